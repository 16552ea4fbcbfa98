"""Carries on without ranks that have failed, over any backend that can leave ranks out."""

import time
from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar, TypeVarTuple, overload

import torch

from hybrid_ep.backend.fault.blame import StoreDown
from hybrid_ep.backend.fault.membership import Membership, Proposal
from hybrid_ep.backend.interface import (
    Backend,
    BufferKind,
    CombineCall,
    Combined,
    Context,
    Delivery,
    DispatchCall,
    Finish,
    RunCombine,
    RunDispatch,
    Transfer,
)
from hybrid_ep.errors import ConfigError, Error, InputError, PeerError
from hybrid_ep.plan import Cluster
from hybrid_ep.runtime.capture import capturing

Args = TypeVarTuple("Args")
T = TypeVar("T")


class Maskable(Backend):
    """A backend that can start again among some of its ranks, if its plan's cluster is maskable."""

    @property
    @abstractmethod
    def broken(self) -> bool:
        """Whether a wait has failed. It waits for nothing."""

    @abstractmethod
    def halt(self) -> int:
        """Waits for all that has been launched. Gives the highest epoch that this rank has used."""

    @abstractmethod
    def resume(self, cluster: Cluster, generation: int, epoch: int) -> None:
        """Mends a halted backend, for the ranks that `cluster` does not mask.

        They all call it, with the highest `epoch` that any of them gave. From then on, a call along
        an older routing is skipped.
        """


class Masking(Backend):
    """Whatever raises a failed wait's error first masks the ranks at fault, and mends the backend.

    So each survivor gets one `PeerError` for a failure, and after it all are in step.
    `on_change` refers weakly to what is called when the calls under way are given up.
    """

    def __init__(self, context: Context, backend_type: type[Backend]) -> None:
        if not issubclass(backend_type, Maskable):
            raise ConfigError(
                f"masking=True, but the {backend_type.name} backend cannot mask ranks: "
                "use intranode, nvshmem, ibgda or torch"
            )
        self._context, self._rank = context, context.peers.rank
        self._inner = backend_type(context)
        self.name = backend_type.name  # type: ignore[misc]
        self.on_change: Callable[[], Callable[[], None] | None] = lambda: None
        self._membership = Membership(context.peers)
        self._together = [self]
        self._changes = 0
        self._unraised: PeerError | None = None
        self._lost: PeerError | None = None

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        return None

    @property
    def masked(self) -> frozenset[int]:
        return self._membership.masked

    def follow(self, leader: "Masking") -> None:
        """From now on the two have one mask, and a failed wait in either mends both."""
        self._membership, self._together = leader._membership, leader._together
        self._together.append(self)

    def set_mask(self, ranks: frozenset[int]) -> None:
        """Holds a membership round with the other ranks. One that leaves waits for nobody."""
        if self._rank not in self.masked and len(ranks | self.masked) == self._context.peers.size:
            raise InputError(f"ranks={sorted(ranks)} would mask all that are left: leave one")
        if self._lost is not None:
            raise self._lost.with_traceback(None)
        membership, (proposal, _) = self._membership, self._halt(ranks)
        deadline = time.monotonic() + self._context.timeout
        try:
            membership.catch_up()
            if self._rank in ranks:
                membership.masked |= ranks
            else:
                membership.join_round(proposal)
                # That round may have been for something else, and a later one may take this rank.
                while self._rank in membership.masked and time.monotonic() < deadline:
                    membership.join_round(proposal)
        except StoreDown:
            raise self._lose("the mask cannot be set", []) from None
        self._apply()
        if self._rank in self.masked - ranks:
            raise self._left_out()

    def dispatch(self, call: DispatchCall) -> Transfer[Delivery]:
        transfer = self._run(self._inner.dispatch, call)
        return Transfer(transfer.result, self._guarded(transfer.finish))

    def combine(self, call: CombineCall) -> Transfer[Combined]:
        transfer = self._run(self._inner.combine, call)
        return Transfer(transfer.result, self._guarded(transfer.finish))

    @overload
    def prepare(self, call: DispatchCall) -> RunDispatch: ...

    @overload
    def prepare(self, call: CombineCall) -> RunCombine: ...

    def prepare(self, call: DispatchCall | CombineCall) -> RunDispatch | RunCombine:
        inner = self._inner.prepare(call)

        def run(*arguments: Any) -> Any:
            result: Any = self._run(inner, *arguments)
            return result if result[-1] is None else (*result[:-1], self._guarded(result[-1]))

        return run

    def refuse(self, lane: int | None) -> None:
        if self._rank not in self.masked:
            self._run(self._inner.refuse, lane)

    def buffer(self, kind: BufferKind, index: int) -> torch.Tensor:
        if self._rank in self.masked:  # A first fetch would wait for all the others.
            raise self._left_out()
        return self._inner.buffer(kind, index)

    def fault(self) -> Error | None:
        """A failed wait is not told here, since the caller would take a turn before raising it."""
        unraised, self._unraised = self._unraised, None
        if unraised is not None or self._inner.broken:
            return unraised
        fault = self._inner.fault()
        return None if self._inner.broken else fault

    def synchronize(self) -> None:
        self._inner.synchronize()
        if self._rank in self.masked:
            self._unraised = self._left_out()
        elif self._inner.broken:
            self._unraised = self._recover()

    def stats(self) -> dict[str, Any]:
        return self._inner.stats()

    def memory_bytes(self) -> int:
        return self._inner.memory_bytes()

    def close(self) -> None:
        self._inner.close()

    def release(self) -> None:
        self._inner.release()

    def _run(self, operation: Callable[[*Args], T], *arguments: *Args) -> T:
        if self._rank in self._membership.masked:
            raise self._left_out()
        try:
            return operation(*arguments)
        except PeerError as error:
            if not self._inner.broken or capturing():
                raise
            raise self._recover() from error.__cause__

    def _guarded(self, finish: Finish | None) -> Finish | None:
        """The second half of a started call must not run among other ranks than the first."""
        if finish is None:
            return None
        changes = self._changes

        def finish_if_current() -> None:
            if changes != self._changes:
                raise PeerError("the mask changed while this call was under way: make it again")
            finish()

        return finish_if_current

    def _recover(self) -> PeerError:
        """Masks the ranks that do not join a round, and gives the error that says so."""
        if self._lost is not None:
            return self._lost.with_traceback(None)
        membership, before = self._membership, self.masked
        proposal, failure = self._halt(before)
        try:
            if not membership.catch_up():
                membership.join_round(proposal)
        except StoreDown:
            return self._lose(str(failure), proposal.suspects)
        self._apply()
        if self._rank in self.masked:
            return self._left_out()
        return PeerError(
            f"{failure}. The mask is now {sorted(self.masked)}: all other ranks must start the "
            "step again",
            self.masked - before,
        )

    def _halt(self, masked: frozenset[int]) -> tuple[Proposal, Error | None]:
        """What this rank proposes in a round, and the error of its failed wait, if it had one."""
        epoch = max(each._inner.halt() for each in self._together)
        broken = [each._inner for each in self._together if each._inner.broken]
        failure = broken[0].fault() if broken and self._rank not in self.masked else None
        return Proposal(
            masked, failure.ranks if isinstance(failure, PeerError) else (), epoch
        ), failure

    def _apply(self) -> None:
        for each in self._together:
            each._resume()

    def _resume(self) -> None:
        membership, context = self._membership, self._context
        self._changes += 1
        if listener := self.on_change():
            listener()
        if self._rank not in membership.masked:
            context.peers.restart(membership.generation)
            cluster = replace(context.plan.cluster, masked=membership.masked)
            self._inner.resume(cluster, membership.generation, membership.epoch)

    def _lose(self, what: str, ranks: Collection[int]) -> PeerError:
        lost = PeerError(
            f"{what}. The ranks agree on a mask through the group's store, which is gone: restart",
            ranks,
        )
        for each in self._together:
            each._lost = lost
        return lost

    def _left_out(self) -> PeerError:
        return PeerError(
            f"rank {self._rank} is masked, so it can make no calls until it and all the others "
            "call set_mask without it",
            [self._rank],
        )
