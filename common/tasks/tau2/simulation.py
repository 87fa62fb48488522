"""Step tau2's orchestrator directly, because its Gymnasium wrapper turns a crash into reward 0."""

import ast
import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from loguru import logger

logger.disable("tau2")  # Do this first, because importing tau2 also logs.

import httpx  # type: ignore[import-not-found, unused-ignore]
import litellm
from tau2.config import DEFAULT_MAX_ERRORS, DEFAULT_MAX_STEPS
from tau2.data_model.message import AssistantMessage, ToolCall, UserMessage
from tau2.data_model.simulation import SimulationRun, TerminationReason
from tau2.evaluator import evaluator_nl_assertions
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.orchestrator.orchestrator import Orchestrator, Role
from tau2.registry import registry
from tau2.user.user_simulator import UserSimulator
from tau2.utils.llm_utils import generate

from ...endpoint import api_key, without_key
from ...errors import UserError, summary
from ...files import json_in
from ...records import Message

litellm.suppress_debug_info, litellm.telemetry = True, False
# tau2's own client has ten connections, for which all the episodes of a batch would queue.
litellm.client_session = httpx.Client(limits=httpx.Limits(max_connections=None))
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip


def arithmetic(node: Any) -> float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    operands = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
    return OPERATORS[type(node.op)](*map(arithmetic, operands))


def safe_arguments(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Evaluate `calculate` safely, as tau2 would `eval` the model's text. tau2 then only rounds."""
    if name != "calculate":
        return arguments
    try:
        value = arithmetic(ast.parse(arguments["expression"].strip(), mode="eval").body)
        return {"expression": f"{value:.10f}"}
    except Exception:  # The model wrote the text, so any error is possible.
        return {"expression": "?"}  # tau2 rejects this expression.


@contextmanager
def as_outage() -> Iterator[None]:
    """As in tau2, a failure of the user or the grader is retried, and is never the agent's loss.

    A server may echo the API key, and episodes store the error's text, so it is redacted.
    """
    try:
        yield
    except Exception as error:
        raise ConnectionError(without_key(f"{type(error).__name__}: {error}")) from None


def ask_judge(*args: Any, **options: Any) -> Any:
    """tau2 parses the judge's whole reply as JSON, but many models add a fence or a remark."""
    reply = generate(*args, **options)
    if not (verdicts := json_in(reply.content or "", dict)):
        raise ValueError(f"the judge gave no JSON object: {reply.content!r:.200}")
    reply.content = json.dumps(verdicts)
    return reply


class Agent:
    """A stub agent for the orchestrator, which returns the `reply` that was last set."""

    reply: Any = None

    def generate_next_message(self, message: Any, state: None) -> tuple[Any, None]:
        return self.reply, None

    def get_init_state(self, message_history: Any = None) -> None: ...

    def set_seed(self, seed: int) -> None: ...

    def is_stop(self, message: Any) -> bool:
        return False  # As with tau2's own agent, only the user ends a conversation.


class Conversation:
    def __init__(self, domain: "Domain", task: Any, seed: int) -> None:
        env = registry.get_env_constructor(domain.name)()
        own_tools = getattr(task, "user_tools", None)
        tools = env.get_user_tools(*[own_tools] * bool(own_tools)) if env.user_tools else None
        user = UserSimulator(
            llm=domain.user,
            llm_args=domain.server | {"temperature": domain.user_temperature},
            instructions=task.user_scenario,
            tools=tools,
        )
        self.tools = [tool.openai_schema for tool in env.get_tools()]
        self.policy, self.agent = env.get_policy(), Agent()
        limits = {"max_steps": DEFAULT_MAX_STEPS, "max_errors": DEFAULT_MAX_ERRORS}
        self.run = Orchestrator(
            domain.name, self.agent, user, env, task, seed=seed % 2**31, **limits
        )
        self.run.initialize()
        self.errors = 0  # of the agent's own calls

    def opening(self) -> list[Message]:
        messages = self.listen()
        if self.run.done:
            raise ConnectionError("the simulated user ended the conversation before it began")
        return messages

    def advance(self) -> None:
        """Take one step, and apply the limits that tau2's own loop checks between steps."""
        run = self.run
        run.step()
        if run.to_role != Role.ENV and run.step_count >= run.max_steps:
            run.done, run.termination_reason = True, TerminationReason.MAX_STEPS
        if run.to_role != Role.ENV and run.num_errors >= run.max_errors:
            run.done, run.termination_reason = True, TerminationReason.TOO_MANY_ERRORS

    def listen(self) -> list[Message]:
        """Let the user and the tools act until it is the agent's turn."""
        with as_outage():
            while not self.run.done and self.run.to_role != Role.AGENT:
                self.advance()
        if self.run.to_role != Role.AGENT:  # The last message was meant for the user.
            return []
        heard = getattr(self.run.message, "tool_messages", [self.run.message])
        self.errors += sum(getattr(message, "error", False) for message in heard)
        return [{"role": m.role, "content": without_key(m.content or "")} for m in heard]

    def say(self, text: str) -> list[Message]:
        self.agent.reply = AssistantMessage(role="assistant", content=text)
        self.advance()
        return self.listen()

    def call(self, calls: list[tuple[str, dict[str, Any]]]) -> list[Message]:
        made = [
            ToolCall(
                id=f"{self.run.step_count}-{i}", name=name, arguments=safe_arguments(name, given)
            )
            for i, (name, given) in enumerate(calls)
        ]
        self.agent.reply = AssistantMessage(role="assistant", tool_calls=made)
        self.advance()
        return self.listen()

    def reward(self) -> float | None:
        """Return the reward, or None before the end. tau2 gives 0 if a limit was the end."""
        run = self.run
        if not run.done:
            return None
        untimed = {"id": "", "start_time": "", "end_time": "", "duration": 0}
        simulation = SimulationRun(
            **untimed,
            task_id=run.task.id,
            termination_reason=run.termination_reason,
            messages=run.trajectory,
        )
        with as_outage():
            graded = evaluate_simulation(
                simulation, run.task, EvaluationType.ALL, False, run.domain
            )
        if graded.reward and graded.nl_assertions is not None:
            asked = run.task.evaluation_criteria.nl_assertions or []
            if len(graded.nl_assertions) < len(asked):  # tau2 takes a missing verdict for a pass.
                raise ConnectionError(f"the judge did not rule on all {len(asked)} assertions")
        return float(graded.reward)


class Domain:
    def __init__(self, name: str, user: str, judge: str, url: str, user_temperature: float) -> None:
        try:
            self.tasks = {task.id: task for task in registry.get_tasks_loader(name)()}
            self.splits = registry.get_task_splits_loader(name)()
        except (KeyError, TypeError, OSError, ValueError) as error:
            raise UserError(
                f"--env tau2 cannot load the domain {name!r} ({summary(error)}). It takes retail, "
                "airline or telecom, or several joined by +. --data holds tau2/domains."
            ) from None
        self.name, self.user, self.user_temperature = name, f"openai/{user}", user_temperature
        self.server = {"api_base": url, "api_key": api_key(), "temperature": 0.0}
        # tau2 has no setting for its judge, which would default to an OpenAI model.
        evaluator_nl_assertions.DEFAULT_LLM_NL_ASSERTIONS = f"openai/{judge}"
        evaluator_nl_assertions.DEFAULT_LLM_NL_ASSERTIONS_ARGS = self.server
        evaluator_nl_assertions.generate = ask_judge
        try:
            with as_outage():
                for model in {user, judge}:
                    question = UserMessage(role="user", content="Answer with one word: ready?")
                    generate(f"openai/{model}", [question], **self.server)
        except ConnectionError as error:
            raise UserError(
                f"--env tau2: the server at {url} failed ({error!s:.300}). Check the url, user and "
                "judge of --env-args, and OPENAI_API_KEY."
            ) from None

    def open(self, task: str, seed: int) -> Conversation:
        return Conversation(self, self.tasks[task], seed)


load_domain = cache(Domain)  # All instances share one copy.
