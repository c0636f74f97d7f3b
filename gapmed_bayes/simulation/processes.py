"""The processes that the simulator advances, and the arm that each follows.

A process has an index: a hazard's own, then one for each marker, and last one for the end of an episode that is in
progress at entry. An *exposure assignment* (a counterfactual regime) is an array of the arm that each process follows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import LinearPredictor

# The arm of a process whose events never happen. A prevented marker stays at its value at entry.
PREVENTED = -1
ONSET_NAME, DURATION_NAME, ENTRY_EPISODE = "onset", "duration", "entry episode"
# With more mediating processes, not all of their subsets are simulated.
MAX_EXHAUSTIVE_PROCESS_COUNT = 4


class MediatingProcess(NamedTuple):
    """A process that follows its own exposure, and so has its own share of the indirect effect."""

    name: str
    process_index: int


def find_process_index(design: Design, process: LinearPredictor) -> int:
    return [*design.hazards, *design.markers].index(process)


def get_entry_episode_index(design: Design) -> int:
    return len(design.hazards) + len(design.markers)


def list_mediating_processes(design: Design, has_entry_episode: bool) -> list[MediatingProcess]:
    """Return the event types, or the parts of episodes, and then the markers."""
    names = [ONSET_NAME, DURATION_NAME] if design.episode else [hazard.event for hazard in design.recurrent]
    indices = [find_process_index(design, hazard) for hazard in design.mediating_hazards]
    processes = list(map(MediatingProcess, names, indices, strict=True))
    if has_entry_episode:
        processes.append(MediatingProcess(ENTRY_EPISODE, get_entry_episode_index(design)))
    return processes + [MediatingProcess(each.name, find_process_index(design, each)) for each in design.markers]


def list_process_subsets(process_count: int) -> list[int]:
    """Return the subsets of the mediating processes that follow the comparison, as increasing bit masks.

    With many processes, these are only the subsets that hold or lack at most one of them.
    """
    subsets = range(2**process_count)
    if process_count <= MAX_EXHAUSTIVE_PROCESS_COUNT:
        return list(subsets)
    return [subset for subset in subsets if subset.bit_count() in (0, 1, process_count - 1, process_count)]


def make_assignment(design: Design, arms: Mapping[int, int]) -> np.ndarray:
    """Return the assignment with these `arms`, by process index. All other processes are prevented.

    By default an episode at entry follows the arm of the later episodes' ends.
    """
    entry_episode = get_entry_episode_index(design)
    assignment = np.full(entry_episode + 1, PREVENTED)
    assignment[list(arms)] = list(arms.values())
    if design.episode and entry_episode not in arms:
        assignment[entry_episode] = assignment[find_process_index(design, design.episode)]
    return assignment


def make_natural_course(design: Design, *, with_dropout: bool) -> np.ndarray:
    """Return an array of one assignment, in which every process follows the first arm."""
    processes = [each for each in (*design.hazards, *design.markers) if with_dropout or each is not design.dropout]
    return make_assignment(design, {find_process_index(design, each): 0 for each in processes})[None]
