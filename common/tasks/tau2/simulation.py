"""Step tau2's orchestrator directly, because its Gymnasium wrapper turns a crash into reward 0."""

import ast
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from loguru import logger

logger.disable("tau2")  # Do this first, because importing tau2 also logs.

import litellm
import openai
from tau2.data_model.message import AssistantMessage, ToolCall, UserMessage
from tau2.data_model.simulation import SimulationRun
from tau2.evaluator import evaluator_nl_assertions
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.orchestrator.orchestrator import Orchestrator, Role
from tau2.registry import registry
from tau2.user.user_simulator import UserSimulator
from tau2.utils.llm_utils import generate

from ...endpoint import api_key, without_key
from ...errors import UserError, summary
from ...records import Message

litellm.suppress_debug_info, litellm.telemetry = True, False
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
def key_redacted() -> Iterator[None]:
    """Redact the API key from errors: a server may echo it, and episodes store the error text."""
    try:
        yield
    except Exception as error:
        # A server failure is an outage, but a rejected request may be the policy's fault.
        down = isinstance(error, openai.APIError) and not isinstance(error, openai.BadRequestError)
        kind = ConnectionError if down else RuntimeError
        raise kind(without_key(f"{type(error).__name__}: {error}")) from None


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
        self.run = Orchestrator(domain.name, self.agent, user, env, task, seed=seed % 2**31)
        self.run.initialize()
        self.errors = 0

    def listen(self) -> list[Message]:
        """Let the user and the tools act until it is the agent's turn."""
        with key_redacted():
            for _ in range(self.run.max_steps):  # the user may call tools of its own
                if self.run.done or self.run.to_role == Role.AGENT:
                    break
                self.run.step()
            else:
                raise RuntimeError("the simulated user never stops calling tools")
        heard = getattr(self.run.message, "tool_messages", [self.run.message])
        self.errors += sum(getattr(message, "error", False) for message in heard)
        return [{"role": m.role, "content": without_key(m.content or "")} for m in heard]

    def say(self, text: str) -> list[Message]:
        self.agent.reply = AssistantMessage(role="assistant", content=text)
        self.run.step()
        return self.listen()

    def call(self, calls: list[tuple[str, dict[str, Any]]]) -> list[Message]:
        made = [
            ToolCall(
                id=f"{self.run.step_count}-{i}", name=name, arguments=safe_arguments(name, given)
            )
            for i, (name, given) in enumerate(calls)
        ]
        self.agent.reply = AssistantMessage(role="assistant", tool_calls=made)
        self.run.step()
        return self.listen()

    def reward(self) -> float | None:
        """Return the reward, or None before the end. As in tau2, ten failed calls give reward 0."""
        run = self.run
        if not run.done:
            return 0.0 if self.errors >= run.max_errors else None
        untimed = {"id": "", "start_time": "", "end_time": "", "duration": 0}
        simulation = SimulationRun(
            **untimed,
            task_id=run.task.id,
            termination_reason=run.termination_reason,
            messages=run.trajectory,
        )
        with key_redacted():
            graded = evaluate_simulation(
                simulation, run.task, EvaluationType.ALL, False, run.domain
            )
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
        try:
            with key_redacted():
                for model in {user, judge}:
                    question = UserMessage(role="user", content="Answer with one word: ready?")
                    generate(f"openai/{model}", [question], **self.server)
        except (ConnectionError, RuntimeError) as error:
            raise UserError(
                f"--env tau2: the server at {url} failed ({error!s:.300}). Check the url, user and "
                "judge of --env-args, and OPENAI_API_KEY."
            ) from None

    def open(self, task: str, seed: int) -> Conversation:
        return Conversation(self, self.tasks[task], seed)


load_domain = cache(Domain)  # All instances share one copy.
