"""A run's preference pairs: given in files or mined in batches, then split and stored."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from . import loop_report, storage
from .errors import UserError
from .logs import Pair, read_logs, read_pairs
from .loop_report import Counts
from .model import ranks
from .records import Episode
from .run.best import Rows, Trial
from .run.folder import write_json
from .run.run import Run
from .seeds import Batch, draw_batch, stable_seed

MAX_FALL = 1.0  # nats per token: the model can no longer write a chosen reply that fell further


def check_flags(args: Any) -> None:
    if args.env == "none" and not (args.logs or args.pairs):
        raise UserError("--env none leaves nothing to mine: give --logs or --pairs")
    if args.mine_only and (args.pairs or args.eval_only or (args.logs and args.resume)):
        raise UserError(
            "--mine-only cannot be used with --pairs, --eval-only, or a resume of --logs"
        )


@ranks.first_only
def save(run: Run, pairs: Iterable[Pair], survey: Counts) -> None:
    storage.write(run, "pairs.jsonl", (pair.as_row() for pair in pairs))
    if survey.counts:
        write_json(run.folder.path / "loops.json", summary := survey.summary())
        loop_report.print_loops(summary, run.folder.path / "pairs.jsonl")


def mine_logs(run: Run, survey: Any) -> None:
    """Read one run at a time, so that logs of any size fit into memory."""
    logs = tqdm(read_logs(run.args.logs, survey.left_out), unit=" runs", leave=False)
    save(run, survey.pairs_of(logs), survey)


class PairData:
    """`survey` is the script's miner of logs, and `target` the class of a pair's two samples."""

    def __init__(self, run: Run, survey: Any, target: Any) -> None:
        self.run, self.args, self.survey = run, run.args, survey
        self.mined_type = tuple[list[tuple[Pair, tuple[target, target]]], dict[str, Any]]
        self.splits: dict[str, list[Any]] = {"train": [], "dev": [], "held_out": []}
        self.resumed = bool(kept := storage.kept(run))
        for row in kept:
            self.splits[row["split"]].append(tuple(target(**side) for side in row["pair"]))
        self.pairs = [] if self.resumed else read_pairs(self.args.pairs)  # as text
        if self.args.logs and not self.resumed:
            self.pairs += survey.pairs_of(read_logs(self.args.logs, survey.left_out))
            print("The logs hold {runs} runs, which give {pairs} pairs.".format_map(survey.counts))
        if (self.args.logs or self.pairs) and not self.resumed:
            self.require_pairs()
        self.needs_mining = not (self.pairs or self.resumed)

    def trains_on(self, pair: Pair) -> bool:
        """To rerun a test after a fix is right, even if it fails in the same way."""
        return self.args.after_changes or not pair.after_file_change

    def require_pairs(self) -> None:
        if skipped := sum(not self.trains_on(pair) for pair in self.pairs):
            line = (
                f"{skipped} of {len(self.pairs)} pairs repeat a call after a file change, and are "
                "not trained on. --after-changes trains on them, as the paper does."
            )
            if skipped == len(self.pairs):
                raise UserError(f"there are no pairs to train on: {line}")
            self.run.note("Pairs", line, quiet="Pairs" in self.run.state.get("notes", {}))
        if not self.pairs:
            raise UserError(
                "there are no pairs to train on. A pair needs a loop that another call ends, and "
                "{looping_runs} of {runs} runs looped. Mine more runs, or an agent that forgets "
                "more.".format_map(self.survey.counts)
            )

    def texts(self) -> list[str]:
        return [message["content"] for pair in self.pairs for message in pair.prompt]

    def tokenize(self, encode: Callable[[Pair], Any]) -> None:
        """Split the given pairs. With no environment, those of a tenth of the runs are held out.

        A third as many runs again give the dev pairs, if there are enough to spare one.
        """
        args, encoded, refusals = self.args, [], []
        for pair in filter(self.trains_on, self.pairs):
            try:
                encoded.append((pair.run, encode(pair)))
            except ValueError as error:
                refusals.append(f"{pair.run}, as {error}")
        if refusals and not encoded:
            raise UserError(f"no pair can be written for this model, such as that of {refusals[0]}")
        if refusals:
            self.run.warn(f"{len(refusals)} pairs are left out, such as that of {refusals[0]}")
        given = len(encoded)
        fit = [
            (name, targets)
            for name, targets in encoded
            if max(len(target.prompt_ids + target.ids) for target in targets) <= args.max_context
        ]
        if len(fit) < given:
            self.run.warn(f"{given - len(fit)} of {given} pairs exceed --max-context: left out")
        names = sorted({name for name, _ in fit}, key=stable_seed)
        held = set(names[: math.ceil(len(names) / 10)] if args.env == "none" else [])
        if given and len(held) == len(names):
            raise UserError(
                f"only {len(names)} runs have pairs that fit --max-context {args.max_context}, "
                "which leaves none to train on. With --env none, at least one is held out."
            )
        spare = math.ceil(len(held) / 3) if len(names) >= 10 and args.dev_tasks else 0
        dev = set(names[len(held) :][: min(spare, args.dev_tasks)])
        for name, targets in fit:
            split = "held_out" if name in held else "dev" if name in dev else "train"
            self.splits[split].append(targets)
        if self.splits["held_out"]:
            self.run.show_prompt(self.splits["held_out"][0][0].prompt_ids)

    def mining_batches(self) -> Iterator[Batch]:
        """Yield tasks to play, and expect an `add` for each batch. A resume skips stored ones."""
        if not (self.needs_mining and self.run.envs):
            return
        args, pool, size = self.args, self.run.envs.tasks("train"), self.args.episodes_at_once
        with tqdm(desc="mining pairs", total=args.mine_pairs) as progress:
            for played in range(0, args.mine_episodes, size):
                if not storage.is_done(self.run, "mined", played):
                    tasks = draw_batch(pool, played // size + 1, size, args.seed)
                    tasks = tasks[: args.mine_episodes - played]
                    places = range(played, played + len(tasks))
                    yield tasks, [stable_seed(args.seed, "mine", place) for place in places]
                stored = storage.once(
                    self.run, self.mined_type, lambda: self.added, "mined", played
                )
                self.pairs += [pair for pair, _ in stored[0]]
                self.splits["train"] += [own for pair, own in stored[0] if self.trains_on(pair)]
                self.survey.merge(Counts(**stored[1]))
                progress.update(min(len(self.splits["train"]), args.mine_pairs) - progress.n)
                if len(self.splits["train"]) >= args.mine_pairs:
                    return

    def add(self, mined: list[Any], found: Sequence[Any], episodes: list[Episode]) -> None:
        """Take a batch's pairs, as text and as tokens, and the loops of each episode that ran."""
        self.run.log_episodes("mine", 0, episodes)
        counts = Counts(self.survey.ignore)
        for loops in found:
            counts.count(loops)
        if not self.pairs:
            loop_report.show_loops(self.run, [e for e in episodes if e.end != "outage"], found)
        self.added = mined, vars(counts)

    def finish(self) -> list[Any]:
        """Save the pairs, and return those to train on."""
        if not self.resumed:
            if not self.needs_mining:
                loop_report.show_pairs(self.run, [*filter(self.trains_on, self.pairs)])
            save(self.run, self.pairs, self.survey)
        if not (self.resumed or self.args.mine_only):
            self.require_pairs()
            rows = ((split, pair) for split, pairs in self.splits.items() for pair in pairs)
            storage.keep(self.run, ({"split": s, "pair": [*map(vars, pair)]} for s, pair in rows))
        return self.splits["train"]

    def trial(self, score_pairs: Callable[..., Iterator[Any]]) -> Trial | None:
        """With no environment, check whether the policy prefers y+, and can still write it.

        DPO can win its margin by making both replies unlikely, and the model then writes nonsense.
        """
        # Too few runs leave no dev pairs, but a collapse shows on training pairs too.
        dev = (self.splits["dev"] or self.splits["train"][:2])[: self.args.dev_tasks]

        @torch.no_grad()
        def trial(number: int) -> Rows:
            rows = []
            for s in score_pairs(dev) if number < 2 else []:  # a repeat is no new evidence
                per_token, fall = s.logp / s.lengths, (s.ref_logp - s.logp) / s.lengths
                intact = fall[:, 0] < MAX_FALL
                preferred = intact & (per_token[:, 0] > per_token[:, 1])
                rows += torch.stack([preferred, intact], dim=1).float().tolist()
            return ranks.gather(rows)

        return None if self.run.envs else trial
