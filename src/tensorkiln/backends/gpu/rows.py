"""Shares the rows of a reduction or a scan out among teams. A long row is cut into pieces."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.backends.gpu.block_reduce import Teams
from tensorkiln.backends.gpu.grid import (
    GROUP,
    STAGE,
    GpuContext,
    axes_of,
    index_at,
    only_if,
    pinned_here,
    thread_of,
)
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.index_maps import Index, as_index
from tensorkiln.backends.kernels.row_operations import MAX_SUM_CHAIN, combiner_of
from tensorkiln.graph import Node
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, ceil_div, clamp, hint, minimum, product

# With fewer elements for each thread, combining their totals would cost more than making them.
MIN_SHARE = 8
# This many neighbours' accesses make one transaction.
COALESCED = 32
# Pieces cost launches and further trips through memory. So a row stays whole up to this many
# elements for each member of its team, and up to a length that stays in the first-level cache.
MAX_WHOLE_SHARE, MAX_WHOLE_LENGTH = 256, 16384
# With this many elements of a piece for each member, a million make 256 groups.
MIN_PIECE_SHARE = 16


def _teams(length: Dim, is_contiguous: bool) -> Teams:
    """Neighbouring threads read neighbouring elements: of one row if those are, or else of many."""
    wanted = 1 << max(hint(length) // MIN_SHARE, 1).bit_length() - 1
    if not is_contiguous:
        return Teams(min(wanted, GROUP // COALESCED), gap=COALESCED)
    return Teams(min(wanted if isinstance(length, int) else max(wanted, COALESCED), GROUP))


class Rows:
    """In even stages a team takes a piece of a row, and in odd ones the totals of a row's pieces.

    Pieces depend only on the length of a row. If that is short, the row is one piece, and there
    is only stage 0.
    """

    def __init__(self, k: GpuContext, shape: Shape, row_axes: Sequence[int]) -> None:
        self._k, self._shape, b, axes = k, shape, k.b, axes_of(k, shape)
        self._within, outer = ([a for a in axes if (a in row_axes) == x] for x in (True, False))
        length, count = (product(shape[a] for a in some) for some in (self._within, outer))
        self._length, self._count = length, count
        self.teams = teams = _teams(length, is_contiguous=axes[-1:] == self._within[-1:])

        whole = min(MAX_WHOLE_SHARE * teams.size, MAX_WHOLE_LENGTH)
        self._split = split = clamp(length - whole, 0, 1)
        # Pieces grow so that their totals are few enough to be a whole row themselves.
        share = clamp(ceil_div(length, teams.size * whole), MIN_PIECE_SHARE, MAX_SUM_CHAIN)
        self._pieces = 1 + split * (ceil_div(length, teams.size * share) - 1)
        self._busy_teams = count * (1 + (self._pieces - 1) * (1 - STAGE % 2))
        self.may_split = split != 0
        self.stage: Dim = 0
        self.pieces: Dim = 1
        self.piece_length, busy_teams = length, count
        if self.may_split:
            self.stage, self.pieces = k.argument("stage", STAGE), k.argument("pieces", self._pieces)
            piece_length = length + split * (teams.size * share - length)
            self.piece_length = k.argument("piece_length", piece_length)
            busy_teams = k.argument("teams", self._busy_teams)

        self.thread = thread_of(b)
        self.member = teams.member_of(self.thread)
        team = k.task * teams.count + teams.team_of(self.thread)
        self.is_busy = b.below(team, busy_teams)
        self.is_leader = self.is_busy & b.below(self.member, 1)
        # A team that has no work repeats the last, since every thread must come to the exchanges.
        team = b.let("team", minimum(team, busy_teams - 1))
        self.is_split = b.below(1, self.pieces)
        self.piece: Dim = 0
        if self.may_split:  # whole rows are spared the division
            piece = only_if(
                self.is_split, lambda: pinned_here(b, b.index(team)) / count, b.index(0)
            )
            self.piece = b.let("piece", piece)
        self._row = b.let("row", team - self.piece * count, limit=count)
        self.row = index_at(self._row, shape, outer)
        self.start = self.piece * self.piece_length
        self.stop = minimum(self.start + self.piece_length, length)

    def index(self, position: Dim) -> Index:
        """Of an element of the team's row."""
        position = self._k.b.let("position", position, limit=self._length)
        return as_index(len(self._shape), self.row | index_at(position, self._shape, self._within))

    def partials(self, node: Node, extra: int = 0) -> Value:
        """Scratch with a place for each piece of each row, and `extra` more for each row."""
        return self._k.scratch(node.dtype, self._split * self._count * (self._pieces + extra))

    def place(self, piece: Dim) -> Dim:
        """Where in the partials a piece of the team's row is."""
        return piece * self._count + self._row

    def is_stage(self, number: int) -> Value:
        return self._k.b.index(self.stage).equals(number)

    @contextmanager
    def share(self, start: Dim, stop: Dim) -> Iterator[Dim]:
        """Loop over this member's part of a range."""
        with self._k.b.range(stop, start=start + self.member, step=self.teams.size) as i:
            yield i

    def total(self, node: Node, start: Dim, stop: Dim, load: Callable[[Dim], Value]) -> Value:
        """The team combines a range as `node` does, and every member gets the result."""
        combine, identity = combiner_of(self._k.b, node)
        mine = self._k.b.variable(identity)
        with self.share(start, stop) as i:
            mine.set(combine(mine.get(), load(i)))
        return self.teams.total(mine.get(), combine, self.thread, self._k.target.wave)

    def schedule(self, last_stage: int) -> Schedule:
        groups = ceil_div(self._busy_teams, self.teams.count)
        return self._k.in_stages(groups, remaining=self._split * last_stage - STAGE)
