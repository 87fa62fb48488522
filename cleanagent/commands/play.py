"""`cleanagent play`: a person or a model plays an environment, and the episodes are kept."""

import json
import os
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import tyro
from tqdm import tqdm

from common import Environments, Episode, Move, Rewards, UserError, draw_batch, stable_seed
from common.endpoint import Refused
from common.envs import LIMITS
from common.envs.outages import retried
from common.errors import plain_errors, printable
from common.files import json_records
from common.logs.log import stored_episode
from common.metrics import result_of, wilson_interval
from common.redaction import public_settings
from common.rewards import score, succeeded
from common.run.folder import Folder, write_json
from common.settings import Count, Positive, RunArgs, check_numbers, flag
from common.text import reading

from . import players

MAY_CHANGE = {"tasks", "out", "url", "concurrency", "device", "env_timeout"}  # when a play goes on
SHARED = "env env_args data env_timeout max_context thinking device model".split()
DAMAGED = "Choose another --out."


@dataclass(frozen=True, kw_only=True)
class PlayArgs:
    """Play an environment, or have a model play it. The folder feeds --demos and --logs."""

    env: str  # a built-in environment, or path/to/file.py:Class
    model: str = ""  # a local model, a run folder, or a name at --url; with none, you play
    url: str = ""  # an OpenAI-compatible server; its key goes into OPENAI_API_KEY
    split: Literal["train", "dev", "test"] = "train"  # only train may be used for --demos
    tasks: int = 0  # episodes, which may repeat tasks; by default up to 100, or 1 for you
    out: str = ""  # by default a new folder under runs/. The same folder again goes on
    env_args: str = "{}"  # the environment's keyword arguments, as JSON
    data: str | None = None  # the benchmark's own files
    seed: int = 0  # of the order of tasks, the environment and a local model's samples
    concurrency: Count = 16  # episodes that a model plays at once
    max_turns: int = 0  # by default 30, or the benchmark's own limit
    max_reply_tokens: int | None = None  # by default 512, or the server's own limit
    max_context: Count = 32768  # tokens per episode, for a local model
    temperature: float | None = None  # by default 1, or the server's own
    thinking: bool = False  # let a local model use its chat template's thinking mode
    env_timeout: Positive = 300.0  # seconds after which a reset or a step counts as hung
    device: str = "auto"  # of a local model


class Kept:
    """The play's folder. Each episode is written as soon as it ends."""

    def __init__(self, args: PlayArgs, data: str) -> None:
        self.args, self.data, self.episodes = args, data, list[Episode]()
        self.folder = Folder(args.out, resume=True)
        self.file = self.folder.path / "episodes.jsonl"
        if self.folder.is_taken():
            self.read()

    def read(self) -> None:
        with reading(self.folder.path, DAMAGED, "--out"):
            stored = json.loads((self.folder.path / "args.json").read_bytes())
            if stored.get("script") != "play":
                raise UserError(f"--out {self.args.out} is taken by a training run. {DAMAGED}")
            earlier = public_settings(PlayArgs(env="")) | stored["args"]  # it may lack newer flags
            for name, value in public_settings(self.args).items():
                if name not in MAY_CHANGE and value != (was := earlier[name]):
                    raise UserError(
                        f"--out {self.args.out} was played with {flag(name)} {was}. {DAMAGED}"
                    )
            self.folder.claim()
            with self.file.open("a+b") as file:  # a kill may have left half a line
                file.seek(0)
                size = file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            rows = json_records(self.file, "--out", DAMAGED) if size else []
            self.episodes = [stored_episode(row) for _, row in rows]

    def add(self, episode: Episode) -> None:
        if not self.episodes:
            self.folder.claim()
            content = {"format": 1, "script": "play", "args": public_settings(self.args)}
            write_json(self.folder.path / "args.json", content | {"data": self.data})
        phase = "play" if self.args.split == "train" else self.args.split  # those are held out
        self.folder.append(self.file.name, [{"phase": phase, "update": 0, **episode.as_row()}])
        self.episodes.append(episode)


def plan(envs: Environments, args: PlayArgs) -> list[tuple[str, int]]:
    """Return each episode's task and seed. Held-out ones are those of a script's evaluation."""
    pool, seen = envs.tasks(args.split), Counter[str]()
    if args.split == "train":
        pool = draw_batch(pool, 1, min(len(pool), args.tasks or 100), args.seed)
    planned = []
    for i in range(args.tasks or (min(len(pool), 100) if args.model else 1)):
        repeat = [seen[task]] if seen[task := pool[i % len(pool)]] else []
        planned.append((task, stable_seed(args.seed, "evaluation", task, *repeat)))
        seen[task] += 1
    return planned


def play_all(
    envs: Environments,
    args: PlayArgs,
    player: players.Player,
    todo: list[tuple[str, int]],
    kept: Kept,
) -> None:
    """Play in batches. A request that the server refuses ends only its own episode, unkept."""
    max_turns = args.max_turns or LIMITS.get(args.env, {}).get("max_turns", 30)
    refusals: list[UserError] = []

    def keep(episode: Episode) -> None:
        kept.add(episode)
        progress.update()

    def end(episodes: list[Episode]) -> None:
        for episode in envs.finish(episodes):
            if "error" not in episode.extra:
                keep(episode)
            if not args.model:
                players.print_step(episode, envs.any_call_form)
                cause = f" ({episode.extra['error']})" if "error" in episode.extra else ""
                print(printable(f"\nEnded: {episode.end}{cause}. Return: {score(episode):g}"))

    def batch(planned: list[tuple[str, int]]) -> list[Episode]:
        episodes = envs.start([task for task, _ in planned], [seed for _, seed in planned])
        end([episode for episode in episodes if episode.end is not None])
        live = [episode for episode in episodes if episode.end is None]
        while live:
            answers = list(zip(live, player(live), strict=True))
            envs.step([Move(episode, text) for episode, text in answers if isinstance(text, str)])
            errors = [answer for _, answer in answers if isinstance(answer, UserError)]
            live = [episode for episode, answer in answers if not isinstance(answer, UserError)]
            end([e for e in live if e.end is not None or len(e.turns) >= max_turns])
            live = [episode for episode in live if episode.end is None]
            refusals.extend(errors)
            for error in (error for error in errors if not isinstance(error, Refused)):
                raise error
        return episodes

    size, before = args.concurrency if args.model else 1, len(kept.episodes)
    envs.wave = envs.at_once  # One process plays them all, even if torchrun's variables are set.
    with tqdm(desc="episodes", total=len(todo), disable=not args.model) as progress:
        for first in range(0, len(todo), size):
            for episode in retried(envs, batch, todo[first : first + size]):
                if episode.end == "error":  # only now is it known that no outage caused it
                    keep(episode)
            if len(refusals) >= 8 and len(kept.episodes) == before:  # it is not about one task
                break
    if missing := len(todo) - len(kept.episodes) + before:
        cause = refusals[0] if refusals else "the environment could not start their tasks."
        raise UserError(f"{missing} episodes were not played, because {cause}")


def summary(episodes: list[Episode]) -> str:
    (rewards := Rewards()).read(episodes)
    wins, n = sum(map(succeeded, episodes)), len(episodes)
    line = f"Mean return: {result_of(episodes)['score']:.3g} in {n} episodes."
    if rewards.reading != "return":
        low, high = wilson_interval(wins, n)
        rate = f"{wins / n:.1%}, or {wins} of {n} (95% interval {low:.1%} to {high:.1%})"
        line = f"Success: {rate}. {line}"
    if errors := [episode.extra["error"] for episode in episodes if "error" in episode.extra]:
        line += f" {len(errors)} crashed the environment. The first: {errors[0]}"
    return printable(line)


def play(args: PlayArgs) -> None:
    public_settings(args)  # from now on, secrets in them are removed from messages
    check_numbers(args)
    if args.url and not args.model:
        raise UserError("--url needs --model, the name of a model on that server")
    args = replace(args, out=args.out or f"runs/play-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")
    player: players.Player | None = None
    if args.url:
        player = players.RemoteModel(args.model, args.url, args.temperature, args.max_reply_tokens)
    settings = RunArgs(  # those that the environment and a local model share with a script
        **{name: getattr(args, name) for name in SHARED}
    )
    with Environments.from_args(settings) as envs:
        envs.native_tools = envs.has_native_form and bool(args.url)
        kept = Kept(args, envs.description)
        done = {(episode.task, episode.seed) for episode in kept.episodes}
        todo = [planned for planned in plan(envs, args) if planned not in done]
        counts = f"{len(done)} played, {len(todo)} to go"
        print(printable(f"{envs.description}, {args.split} split: {counts}"))
        try:
            if todo and not player and args.model:
                player = players.LocalModel(settings, envs, args.temperature, args.max_reply_tokens)
            if todo and not player:
                player = players.person(envs.any_call_form)
            if todo and player:
                play_all(envs, args, player, todo, kept)
        except EOFError:  # the person has stopped
            print()
        except (UserError, KeyboardInterrupt) as error:
            if kept.episodes:
                error.add_note(f"To go on, repeat the command with --out {args.out}")
            raise
        finally:
            kept.folder.lock.release()
            if kept.episodes:
                print(f"{summary(kept.episodes)}\nEpisodes: {kept.file}")


@plain_errors()
def main(words: list[str]) -> None:
    play(tyro.cli(PlayArgs, prog="cleanagent play", args=words))
