"""From the candidates' own times to decisions that hold in the whole model."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from onnxopt.inputs.sizes import Sizes
from onnxopt.job import Job
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.process import Feed, RunFailed, Runnable
from onnxopt.runtime.timing import NOISE, Race
from onnxopt.search.choices.candidates import Candidate, best_variants
from onnxopt.search.choices.guarding import find_fallback, least_gain_behind_guard, peak_limits
from onnxopt.search.choices.measuring import CandidateTimer
from onnxopt.search.choices.models import TunedModels
from onnxopt.search.choices.samples import GraphSamples
from onnxopt.search.choices.selection import BOLD, CAREFUL, LIKELY, Assumptions, promising, without_rivals
from onnxopt.search.deadline import Deadline
from onnxopt.search.guard.envelope import Guard
from onnxopt.search.guard.probing import LOSS, SizeProbe
from onnxopt.search.passes import apply_pass, has_sites, passes
from onnxopt.search.plan import Decision, Plan, TuningConditions
from onnxopt.search.threads import speedup_on_two_threads

# By when, as a share of the time, nothing new is started. Threads, other sizes and memory are tried after.
_CANDIDATES_SHARE, _CONFIRM_SHARE, _LEAVE_OUT_SHARE = 0.5, 0.5, 0.55
# A pass that starts late still gets this share of the time by which it should have ended.
_LEAST_PASS_SHARE = 0.4
# The most that the race at one larger size may take, as a share of the time.
_SHARE_PER_SIZE = 0.125
# A candidate with this speed-up on its own is not doubted.
_SURE = 1.2
# Two sets of choices that differ in a smaller share of the work cannot be told apart in a race.
_LEAST_STAKE = 2 * NOISE
# Each choice has won on its own already, so the whole model only has to agree, and need not prove it again.
_LEAST_SPEEDUP = 1 + NOISE / 2
# On two threads, choices may lose this share of what they gain on the one that was asked for, up to a limit.
_SHARE_AT_RISK, _MOST_AT_RISK = 0.15, 0.075
# The peak is mostly at load, when the runtime holds each weight in this many forms.
_COPIES_AT_LOAD = 3
# The bytes that `--low-memory` lets a choice add.
_FEW_BYTES = 4096


class ChoiceSearch:
    """Times each candidate on its own, keeps those that hold up in the whole model, and guards them.

    `cut` makes of each input of the workload what the driver's model will be given.
    """

    def __init__(self, job: Job, driver: Driver, deadline: Deadline, cut: Callable[[Feed], Feed]) -> None:
        self._job, self._model, self._deadline, self._cut = job, driver.model, deadline, cut
        self._feeds = [(cut(size.feed), size.share) for size in job.workload.sizes]
        self._models = TunedModels(job, driver, self._feeds)
        self._candidates: list[Candidate] = []
        self._kept: list[Candidate] = []
        # What would be kept on other assumptions.
        self._alternatives: dict[Assumptions, list[Candidate]] = {BOLD: [], CAREFUL: []}
        self._reasons: dict[str, str] = {}
        self._guard: Guard | None = None
        # The model with the kept choices and the guard, if there is one.
        self._guarded: Runnable | None = None
        self._total_work = 1.0
        # The choices' speed-up when they were confirmed, and on two threads if that is known.
        self._speedup = 1.0
        self._on_two_threads: float | None = None

    def run(self) -> Plan:
        """A decision for each candidate, and the guard."""
        try:
            self._time_candidates()
            with self._job.timer.keeping_sessions():
                self._job.progress("Tuning: trying the choices in the whole model")
                self._confirm()
                for description, step in (
                    ("leaving out doubtful choices", self._leave_out_doubtful_groups),
                    ("trying other threads", self._fit_two_threads),
                    ("trying other sizes", self._fit_guard),
                    ("measuring memory", self._fit_memory),
                ):
                    if self._kept:
                        self._job.progress(f"Tuning: {description}")
                        step()
        except RunFailed as failure:
            self._drop(self._kept, f"the model did not run while it was tuned: {failure}")
        shapes = [
            {name: list(dims) for name, dims in size.shapes.items()} for size in self._job.workload.sizes
        ]
        on_two = self._on_two_threads if self._kept else None
        loss = 1 - on_two if on_two is not None and on_two < LOSS else 0.0
        conditions = TuningConditions(shapes, self._job.timer.threads, on_two is not None and not loss, loss)
        return Plan(
            decisions=list(map(self._decision, self._candidates)), guard=self._guard, tuned_for=conditions
        )

    def _decision(self, candidate: Candidate) -> Decision:
        is_kept, measurement = candidate in self._kept, candidate.measurement
        reason = (
            self._reasons.get(candidate.id) or measurement.reason or ("faster" if is_kept else "no faster")
        )
        chosen = measurement.best if is_kept else None
        return Decision(
            candidate.id, candidate.site.rule.name, candidate.place, chosen, measurement.milliseconds, reason
        )

    def _race(self, sets: Sequence[Sequence[Candidate]], threads: int | None = None) -> Race:
        models = list(map(self._models.with_choices, sets))
        return self._models.race(models, self._deadline.first(0 if threads else _LEAVE_OUT_SHARE), threads)

    def _drop(self, candidates: Sequence[Candidate], reason: str) -> None:
        self._reasons.update({each.id: reason for each in candidates})
        self._kept = [each for each in self._kept if each.id not in self._reasons]
        if self._guard is not None:
            guarded = [each for each in self._guard.choices if each not in self._reasons]
            self._guard, self._guarded = replace(self._guard, choices=guarded) if guarded else None, None

    def _time_candidates(self) -> None:
        """Pass by pass, time the candidates and apply the promising ones to a copy."""
        job, driver = self._job, self._models.variants.copy()
        timer = CandidateTimer(driver, GraphSamples(job.runtime, driver.model, self._feeds), job.timer)
        all_passes = list(passes(driver))
        # The time of the last passes goes to the others if no node of the model is theirs.
        last_end = max((end for rules, end in all_passes if has_sites(driver, rules)), default=1.0)
        for number, (rules, end) in enumerate(all_passes, start=1):
            job.progress(f"Tuning: timing the candidates, pass {number} of {len(all_passes)}")
            found = timer.candidates(rules)
            until_end = self._deadline.first(_CANDIDATES_SHARE * min(end / last_end, 1))
            timer.measure(found, until_end.rest(at_least=_LEAST_PASS_SHARE))
            self._candidates += found
            if job.options.low_memory:
                self._drop(
                    [e for e in found if e.measurement.added_bytes > _FEW_BYTES], "it enlarges the weights"
                )
            allowed = [each for each in found if each.id not in self._reasons]
            eligible = without_rivals(allowed)
            outdone = [each for each in allowed if each.measurement.gain > 0 and each not in eligible]
            self._drop(outdone, "another choice here gains more")
            self._kept += (kept := promising(eligible, LIKELY))
            for assumptions, others in self._alternatives.items():
                others += promising(eligible, assumptions)
            started = job.timer.now()
            apply_pass(driver, rules, best_variants(kept))
            self._models.build_seconds += job.timer.now() - started
        self._total_work = max(timer.total_work, 1.0)
        if self._kept:
            self._models.adopt(self._kept, driver)

    def _has_time_to_build(self, share: float) -> bool:
        """Whether another set of choices can be built and loaded, which takes about as long again."""
        return self._deadline.first(share).seconds_left >= 2 * self._models.build_seconds

    def _confirm(self) -> None:
        """Race the likeliest set of choices, and a bolder and a more careful one, against none at all."""
        sets = [[], self._kept] if self._kept else [[]]
        for others in self._alternatives.values():
            is_new = all(self._work_at_stake(set(others) ^ set(each)) > _LEAST_STAKE for each in sets)
            if is_new and (len(sets) == 1 or self._has_time_to_build(_CONFIRM_SHARE)):
                self._models.with_choices(others)
                sets.append(others)
        if len(sets) == 1:
            return
        times = self._race(sets)
        speedups = [_LEAST_SPEEDUP, *(times.speedup(index).median for index in range(1, len(sets)))]
        best = sets[speedups.index(max(speedups))]
        reason = "the whole model is no faster with it"
        self._reasons |= {each.id: reason for tried in sets for each in tried if each not in best}
        self._kept, self._speedup = best, max(speedups)

    def _work_at_stake(self, candidates: Iterable[Candidate]) -> float:
        """The share of the model's work that these candidates do."""
        return sum(each.work for each in candidates) / self._total_work

    def _leave_out_doubtful_groups(self) -> None:
        """While there is time, leave out equal layers together, starting with those of doubtful gain."""
        groups: dict[Hashable, list[Candidate]] = defaultdict(list)
        for each in sorted(self._kept, key=lambda each: each.measurement.speedup):
            groups[each.key].append(each)
        for group in groups.values():
            if group[0].measurement.speedup >= _SURE or self._work_at_stake(group) < _LEAST_STAKE:
                continue
            if not self._has_time_to_build(_LEAVE_OUT_SHARE):
                return
            speedup = self._race([self._kept, [each for each in self._kept if each not in group]]).speedup(1)
            if speedup.low > 1 and speedup.median > 1 + NOISE / 2:
                self._drop(group, "the whole model is faster without it")

    def _fit_two_threads(self) -> None:
        """Drop the weakest choices while they lose much on two threads. No guard can test for threads."""
        least = LOSS - min(_SHARE_AT_RISK * (self._speedup - 1), _MOST_AT_RISK)
        while self._kept:
            found = speedup_on_two_threads(self._job.timer, lambda: self._race([[], self._kept], 2), least)
            if found is None or found >= least:
                self._on_two_threads = found
                return
            weakest = sorted(self._kept, key=lambda each: each.measurement.speedup)
            self._drop(weakest[: len(weakest) // 3 + 1], "the model loses with it on two threads")

    def _fit_guard(self) -> None:
        """Guard the choices that need it, or drop them if the guard takes all that they gain."""
        job, models, sizes = self._job, self._models, Sizes(self._model)
        feeds, seconds = [feed for feed, _ in self._feeds], _SHARE_PER_SIZE * self._deadline.seconds
        probe = SizeProbe(
            job.timer, models.with_choices([]), sizes, feeds, self._cut, seconds_per_size=seconds
        )
        samples = [job.reference.feed_of(trial) for trial in job.reference.trials if trial.is_real]
        spreading = [each for each in self._kept if each.site.rule.spreads]
        peaks = peak_limits(self._model, sizes, samples) if spreading else {}
        safe = [each for each in self._kept if not (peaks and each in spreading)]
        tuned = models.with_choices(self._kept)
        fallback = find_fallback(
            safe,
            lambda choices: probe.loses(models.with_choices(choices), beside=[tuned]),
            self._deadline,
        )
        if not (behind_guard := [each for each in self._kept if each not in fallback]):
            return
        plain = models.with_choices(fallback)

        def gains(model: Runnable) -> bool:
            speedup = models.race([plain, model], self._deadline).speedup(1).median
            return speedup >= least_gain_behind_guard(self._model, tests_peaks=bool(peaks))

        if not gains(tuned):
            self._drop(behind_guard, "it needs a guard, and gains too little for that")
        elif (bounds := probe.bounds(tuned, plain)) or peaks:
            self._guard = Guard([each.id for each in behind_guard], bounds, peaks)
            if (guarded := self._whole_model()) is not None and not gains(guarded):
                self._drop(behind_guard, "it needs a guard, with which the model is no faster")

    def _whole_model(self) -> Runnable | None:
        """The model with the kept choices and their guard. If none can be put in, those choices go."""
        if self._guard is None:
            return self._models.with_choices(self._kept)
        if self._guarded is None:
            self._guarded = self._models.guarded(self._kept, self._guard)
        if self._guarded is None:
            behind_guard = [each for each in self._kept if each.id in self._guard.choices]
            self._drop(behind_guard, "it needs a guard, and its nodes cannot move into a branch")
        return self._guarded

    def _fit_memory(self) -> None:
        """Drop the choices that gain least for their bytes until the peak memory is within its limit."""
        job = self._job
        original = job.original_peak_megabytes
        limit = 1.05 * original + 2 if job.options.low_memory else 2 * original + 100
        # Each round builds the model again, and the weights may not be what takes the memory.
        least = 1
        while self._kept:
            if (model := self._whole_model()) is None:
                continue
            if (excess := job.timer.peak_megabytes((model, self._feeds[0][0])) - limit) <= 0:
                return
            dropped = self._least_worth_their_bytes(1e6 * excess, least)
            self._drop(dropped, f"the peak memory would pass {limit:.0f} MB")
            least *= 2

    def _least_worth_their_bytes(self, excess: float, least: int) -> list[Candidate]:
        """`least` choices or more whose weights make up the excess, up to a third. Guarded ones go first."""
        guarded = () if self._guard is None else self._guard.choices
        kept = [each for each in self._kept if each.id in guarded] or self._kept
        kept = sorted(kept, key=lambda each: each.measurement.gain / max(each.measurement.added_bytes, 1))
        freed = itertools.accumulate(_COPIES_AT_LOAD * each.measurement.added_bytes for each in kept)
        enough = next((count for count, total in enumerate(freed, start=1) if total >= excess), math.inf)
        return kept[: int(min(max(enough, least), len(kept) // 3 + 1))]
