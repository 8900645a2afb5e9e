"""From the candidates' own times to decisions that hold in the whole model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from onnxopt.check.trace import Trace
from onnxopt.graph.io.source import Source
from onnxopt.inputs.feeds import Trial
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.timing import NOISE, Race
from onnxopt.search.choices.candidates import Candidate, CandidateTimer
from onnxopt.search.choices.selection import FAIR, SURE, promising
from onnxopt.search.deadline import Deadline
from onnxopt.search.passes import apply_pass, passes
from onnxopt.search.plan import Decision
from onnxopt.search.variants import VariantBuilder

# By when, as a share of the time, nothing new is started. The checks of other sizes and memory come after.
_CANDIDATES_SHARE, _CONFIRM_SHARE, _LEAVE_OUT_SHARE = 0.5, 0.55, 0.7
# The gain that the whole model must show for any choice to be kept.
_LEAST_GAIN = 1 + NOISE
_RACE_SECONDS = 0.8
# A larger batch of a model this slow behaves as the first input does, and takes long to time.
_SLOW_MILLISECONDS = 50


class ChoiceSearch:
    """Times each candidate on its own, and keeps those that hold up in the whole model."""

    def __init__(self, job: Job, driver: Driver, deadline: Deadline, cut: Callable[[Feed], Feed]) -> None:
        self._job, self._deadline = job, deadline
        self._variants = VariantBuilder(job, driver)
        # The model with each set of choices that has been built.
        self._files: dict[frozenset[Candidate], Source] = {frozenset(): self._variants.file}
        self._feed = cut(job.workload.main.feed)
        self._candidates: list[Candidate] = []
        self._kept: list[Candidate] = []
        self._reasons: dict[str, str] = {}
        self._milliseconds = 0.0
        # How long it takes to apply a set of choices. Loading the result takes about as long again.
        self._build_seconds = 0.0

    def run(self) -> list[Decision]:
        """A decision for each candidate."""
        try:
            self._time_candidates()
            self._job.progress("Tuning: trying the choices in the whole model")
            self._confirm()
            self._leave_out_doubtful_groups()
            self._fit_other_sizes()
            self._fit_memory()
        except RunFailed as failure:
            self._drop(self._kept, f"the model did not run while it was tuned: {failure}")
        kept = _chosen(self._kept)
        return [
            Decision(
                each.id,
                each.site.rule.name,
                each.place,
                kept.get(each.id),
                each.measurement.milliseconds,
                self._reasons.get(each.id)
                or each.measurement.reason
                or ("faster" if each.id in kept else "no faster"),
            )
            for each in self._candidates
        ]

    def _build(self, candidates: Sequence[Candidate]) -> Runnable:
        if (key := frozenset(candidates)) not in self._files:
            self._files[key] = self._variants.build(choices=_chosen(candidates)).file
        return self._variants.runnable(self._files[key])

    def _race(self, sets: Sequence[Sequence[Candidate]], feeds: Sequence[Feed], seconds: float) -> Race:
        """The times of the model with each set of choices: all on the first input, then all on the second."""
        models = [self._build(candidates) for candidates in sets]
        entrants = [(model, feed) for feed in feeds for model in models]
        return self._job.timer.race(entrants, seconds=seconds, rounds=(3, 60))

    def _drop(self, candidates: Sequence[Candidate], reason: str) -> None:
        self._reasons.update({each.id: reason for each in candidates})
        self._kept = [each for each in self._kept if each.id not in self._reasons]

    def _time_candidates(self) -> None:
        """Pass by pass, time the candidates and apply the promising ones to a copy."""
        driver = self._variants.copy()
        timer = CandidateTimer(driver, Trace(self._job.runtime, driver.model, self._feed), self._job.timer)
        all_rules = list(passes(driver))
        for number, (rules, end) in enumerate(all_rules, start=1):
            self._job.progress(f"Tuning: timing the candidates, pass {number} of {len(all_rules)}")
            found = timer.candidates(rules)
            timer.measure(found, self._deadline.first(_CANDIDATES_SHARE * end))
            self._candidates += found
            if self._job.options.low_memory:
                self._drop(
                    [each for each in found if each.measurement.added_bytes > 4096], "it enlarges the weights"
                )
            allowed = [each for each in found if each.id not in self._reasons]
            kept = promising(allowed)
            self._drop(
                [e for e in allowed if e.measurement.speedup >= FAIR and e not in kept],
                "another choice here gains more",
            )
            self._kept += kept
            started = self._job.timer.now()
            apply_pass(driver, rules, _chosen(kept))
            self._build_seconds += self._job.timer.now() - started
        if self._kept:
            self._files[frozenset(self._kept)] = self._job.on_disk(driver.model)

    def _confirm(self) -> None:
        """Race bolder and more careful sets of choices against none at all."""
        if not self._kept:
            return
        sets = [
            [each for each in self._kept if each.measurement.speedup >= least] for least in (0, FAIR, SURE)
        ]
        distinct = [[], *{len(each): each for each in sets if each}.values()]
        for count, candidates in enumerate(distinct):
            if count > 1 and self._deadline.first(_CONFIRM_SHARE).seconds_left < 2 * self._build_seconds:
                distinct = distinct[:count]
                break
            self._build(candidates)
        times = self._race(distinct, [self._feed], _RACE_SECONDS * len(distinct) / 2)
        speedups = [_LEAST_GAIN, *(times.speedup(index).median for index in range(1, len(distinct)))]
        best = distinct[speedups.index(max(speedups))]
        self._milliseconds = times.milliseconds(0).median
        self._drop([each for each in self._kept if each not in best], "the whole model is no faster with it")

    def _leave_out_doubtful_groups(self) -> None:
        """While there is time, leave out equal layers together, starting with those of doubtful gain."""
        groups: dict[Hashable, list[Candidate]] = defaultdict(list)
        for each in sorted(self._kept, key=lambda each: each.measurement.speedup):
            groups[each.key].append(each)
        cost = 2 * self._build_seconds
        for group in groups.values():
            at_stake = sum(each.measurement.milliseconds[each.measurement.best or ""] for each in group)
            if group[0].measurement.speedup >= SURE or at_stake < 2 * NOISE * self._milliseconds:
                continue
            if self._deadline.first(_LEAVE_OUT_SHARE).seconds_left < 2 * cost:
                return
            start, rest = self._job.timer.now(), [each for each in self._kept if each not in group]
            speedup = self._race([self._kept, rest], [self._feed], _RACE_SECONDS).speedup(1)
            if speedup.low > 1 and speedup.median > 1 + NOISE / 2:
                self._drop(group, "the whole model is faster without it")
            cost = self._job.timer.now() - start

    def _fit_other_sizes(self) -> None:
        """Drop choices until the model loses at none of the other sizes that are checked."""
        first, *others = self._job.reference.trials

        def is_telling(trial: Trial) -> bool:
            only_batch = all(
                shape[1:] == first.shapes.get(name, ())[1:] for name, shape in trial.shapes.items()
            )
            return trial.shapes != first.shapes and not (
                only_batch and self._milliseconds > _SLOW_MILLISECONDS
            )

        if feeds := [self._job.reference.feed_of(trial) for trial in others if is_telling(trial)]:
            self._shed(
                lambda: self._loses_on(feeds),
                lambda each: each.measurement.speedup,
                "it loses at another size",
            )

    def _loses_on(self, feeds: Sequence[Feed]) -> bool:
        times = self._race([[], self._kept], feeds, len(feeds) * _RACE_SECONDS / 2)
        return any(times.speedup(2 * at + 1, over=2 * at).median < 1 - NOISE for at in range(len(feeds)))

    def _fit_memory(self) -> None:
        """Drop choices until the peak memory is within its limit."""
        if not self._kept:
            return
        original = self._job.original_peak_megabytes
        limit = 1.05 * original + 2 if self._job.options.low_memory else 2 * original + 100
        self._shed(
            lambda: self._job.timer.peak_megabytes((self._build(self._kept), self._feed)) > limit,
            lambda each: each.measurement.gain / max(each.measurement.added_bytes, 1),
            f"the peak memory would pass {limit:.0f} MB",
        )

    def _shed(self, is_bad: Callable[[], bool], merit: Callable[[Candidate], float], reason: str) -> None:
        """Drop the worse part of what is kept, again and again, until all is well."""
        while self._kept and is_bad():
            self._drop(sorted(self._kept, key=merit)[: len(self._kept) // 3 + 1], reason)


def _chosen(candidates: Sequence[Candidate]) -> dict[str, str]:
    return {each.id: each.measurement.best or "" for each in candidates}
