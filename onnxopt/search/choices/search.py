"""From the candidates' own times to decisions that hold in the whole model."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from onnxopt.check.trace import Trace
from onnxopt.inputs.feeds import Trial
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import Feed, RunFailed
from onnxopt.runtime.timing import NOISE
from onnxopt.search.choices.passes import apply_pass, passes
from onnxopt.search.choices.plan import Decision
from onnxopt.search.choices.selection import FAIR, SURE, promising
from onnxopt.search.choices.survey import Candidate, Survey
from onnxopt.search.choices.workbench import Workbench

# By when, as a share of the time, nothing new is started. The checks of other sizes and memory come after.
_SURVEY_SHARE, _CONFIRM_SHARE, _QUESTION_SHARE = 0.5, 0.55, 0.7
# The gain that the whole model must show for any choice to be kept.
_LEAST_GAIN = 1 + NOISE
_RACE_SECONDS = 0.8
# A larger batch of a model this slow behaves as the first input does, and takes long to time.
_SLOW_MILLISECONDS = 50


class Search:
    def __init__(self, job: Job, driver: Driver) -> None:
        self._job, self._started = job, time.monotonic()
        self._bench = Workbench(job, driver)
        self._feed = job.reference.feed_of(job.reference.trials[0])
        self._candidates: list[Candidate] = []
        self._kept: list[Candidate] = []
        self._reasons: dict[str, str] = {}
        self._milliseconds = 0.0
        # How long it takes to apply a set of choices. Loading the result takes about as long again.
        self._build_seconds = 0.0

    def run(self) -> list[Decision]:
        try:
            self._survey()
            self._job.progress("Tuning: trying the choices in the whole model")
            self._confirm()
            self._question_each_group()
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

    def _time_at(self, share: float) -> float:
        return self._started + share * self._job.options.tune_seconds

    def _drop(self, candidates: Sequence[Candidate], reason: str) -> None:
        self._reasons.update({each.id: reason for each in candidates})
        self._kept = [each for each in self._kept if each.id not in self._reasons]

    def _survey(self) -> None:
        driver = self._bench.start.copy()
        survey = Survey(driver, Trace(self._job.runtime, driver.model, self._feed), self._job.options.threads)
        all_rules = list(passes(driver))
        for number, (rules, end) in enumerate(all_rules, start=1):
            self._job.progress(f"Tuning: timing the candidates, pass {number} of {len(all_rules)}")
            found = survey.candidates(rules)
            survey.measure(found, self._time_at(_SURVEY_SHARE * end))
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
            started = time.monotonic()
            apply_pass(driver, rules, _chosen(kept))
            self._build_seconds += time.monotonic() - started
        self._bench.build(_chosen(self._kept), done=driver)

    def _confirm(self) -> None:
        """Race bolder and more careful sets of choices against none at all."""
        if not self._kept:
            return
        sets = [
            [each for each in self._kept if each.measurement.speedup >= least] for least in (0, FAIR, SURE)
        ]
        distinct = [[], *{len(each): each for each in sets if each}.values()]
        for count, candidates in enumerate(distinct):
            if count > 1 and time.monotonic() + 2 * self._build_seconds > self._time_at(_CONFIRM_SHARE):
                distinct = distinct[:count]
                break
            self._bench.build(_chosen(candidates))
        times = self._bench.race(
            list(map(_chosen, distinct)), [self._feed], _RACE_SECONDS * len(distinct) / 2
        )
        speedups = [_LEAST_GAIN, *(times.speedup(index).median for index in range(1, len(distinct)))]
        best = distinct[speedups.index(max(speedups))]
        self._milliseconds = times.milliseconds(0).median
        self._drop([each for each in self._kept if each not in best], "the whole model is no faster with it")

    def _question_each_group(self) -> None:
        """While there is time, leave out equal layers together, starting with those of doubtful gain."""
        groups: dict[Hashable, list[Candidate]] = defaultdict(list)
        for each in sorted(self._kept, key=lambda each: each.measurement.speedup):
            groups[each.key].append(each)
        cost = 2 * self._build_seconds
        for group in groups.values():
            at_stake = sum(each.measurement.milliseconds[each.measurement.best or ""] for each in group)
            if group[0].measurement.speedup >= SURE or at_stake < 2 * NOISE * self._milliseconds:
                continue
            if (start := time.monotonic()) + 2 * cost > self._time_at(_QUESTION_SHARE):
                return
            rest = [each for each in self._kept if each not in group]
            speedup = self._bench.race(
                [_chosen(self._kept), _chosen(rest)], [self._feed], _RACE_SECONDS
            ).speedup(1)
            if speedup.low > 1 and speedup.median > 1 + NOISE / 2:
                self._drop(group, "the whole model is faster without it")
            cost = time.monotonic() - start

    def _fit_other_sizes(self) -> None:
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
        times = self._bench.race([{}, _chosen(self._kept)], feeds, len(feeds) * _RACE_SECONDS / 2)
        return any(times.speedup(2 * at + 1, over=2 * at).median < 1 - NOISE for at in range(len(feeds)))

    def _fit_memory(self) -> None:
        if not self._kept:
            return
        original = self._job.original_peak_megabytes
        limit = 1.05 * original + 2 if self._job.options.low_memory else 2 * original + 100
        self._shed(
            lambda: self._bench.peak_megabytes(_chosen(self._kept), self._feed) > limit,
            lambda each: each.measurement.gain / max(each.measurement.added_bytes, 1),
            f"the peak memory would pass {limit:.0f} MB",
        )

    def _shed(self, is_bad: Callable[[], bool], merit: Callable[[Candidate], float], reason: str) -> None:
        """Drop the worse part of what is kept, again and again, until all is well."""
        while self._kept and is_bad():
            self._drop(sorted(self._kept, key=merit)[: len(self._kept) // 3 + 1], reason)


def _chosen(candidates: Sequence[Candidate]) -> dict[str, str]:
    return {each.id: each.measurement.best or "" for each in candidates}
