"""What an engine is doing, and what it has done since it started."""

from collections.abc import Collection
from dataclasses import dataclass

from specloom.engine.expert_streaming.stats import ExpertStats
from specloom.engine.schedule.pool import Pool
from specloom.engine.stepper import Stepper


@dataclass(frozen=True)
class PoolUse:
    used: int  # by sequences
    cached: int  # kept only by the prefix cache
    free: int

    @staticmethod
    def of(pools: Collection[Pool]) -> "PoolUse":
        size = sum(pool.size for pool in pools)
        available = sum(pool.available for pool in pools)
        free = sum(pool.free for pool in pools)
        return PoolUse(size - available, max(0, available - free), free)


@dataclass(frozen=True)
class EngineStats:
    """It is read without a lock, so two of its figures may be a step apart."""

    steps: int
    generated: int  # tokens
    guessed: int  # draft tokens
    accepted: int
    running: int  # sequences
    waiting: int
    paused: int
    pages: PoolUse
    slots: PoolUse
    experts: ExpertStats | None  # None unless experts are streamed
    experts_after_prefill: ExpertStats | None  # as `experts` stood when the latest prompt had been read
    silent_seconds: float  # for which the step in progress has made no progress
    failure: str | None  # why no step can ever run again

    @staticmethod
    def of(stepper: Stepper) -> "EngineStats":
        scheduler = stepper.scheduler
        return EngineStats(
            steps=stepper.counts.steps,
            generated=stepper.counts.generated,
            guessed=stepper.counts.guessed,
            accepted=stepper.counts.accepted,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            paused=len(stepper.paused),
            pages=PoolUse.of(scheduler.cache.pages.values()),
            slots=PoolUse.of([scheduler.cache.slots]),
            experts=stepper.expert_cache.stats if stepper.expert_cache else None,
            experts_after_prefill=stepper.counts.experts_after_prefill,
            silent_seconds=stepper.runner.heartbeat.silent_seconds,
            failure=stepper.runner.failure,
        )
