"""The last line of a run that raised no alarm: what was checked, and what was not."""

from mlxnan.cli.shared_run import Tally
from mlxnan.report.words import counted, listed


def is_empty(tallies: list[Tally], unfollowed: list[str]) -> bool:
    """Return whether nothing was checked. Reading data counts, if no work may have gone unseen."""
    return not any(each.arrays or (each.reads and not unfollowed) for each in tallies)


def headline(own: Tally, children: list[Tally], unfollowed: list[str], ended_well: bool) -> str:
    """Return the line. `unfollowed` names the children that were not checked at all."""
    tallies = [own, *children]
    arrays, ops = sum(each.arrays for each in tallies), sum(each.ops for each in tallies)
    if not is_empty(tallies, unfollowed):
        text = f"nothing found in {counted(arrays, 'array')} from {counted(ops, 'op')}"
    else:
        text = "nothing was checked: mlxnan saw MLX compute no result"
    if any(each.arrays for each in children):
        count = sum(each.arrays > 0 for each in tallies)
        text += f" in {count:,} processes" if count > 1 else " in a child process"
    if unseen := sum(each.unseen for each in tallies):
        text += f", but could not see into {counted(unseen, 'call')}"
    if any(each.has_failed for each in tallies):
        text += ", but part of the recording failed"
    if not ended_well:
        text += " before the program ended"
    if cut_short := [each.command for each in children if not each.is_complete]:
        text += f"; killed or still running: {listed(sorted(set(cut_short)))}"
    if unfollowed:
        text += f"; not checked: {listed(sorted(set(unfollowed)))}"
    return text
