"""Select an unbiased sample of recent episodes, with the running episodes as right-censored data.

Short episodes end first, so the latest episodes to end overrepresent them. Waiting for every earlier episode to end
removes that bias, but lags by the longest episode. The window is therefore a synthetic cohort, as in a period life
table: take the latest episodes to start, and replace each one that is still running with the latest earlier episode
that exceeded its age. For a fixed policy, the replacement has the distribution of the running episode's outcome.

A record is one row of an array with the columns below. Records are sorted by `START_ORDER`, newest first.
"""

import numpy as np

START_ORDER, RETURN, LENGTH, SUCCESS, COVERAGE = range(5)
MIN_EPISODE_COUNT = 10
MAX_CENSORED_FRACTION = 0.05
DRIFT_COLUMNS = [RETURN, LENGTH, SUCCESS]
DRIFT_DETECTION_Z_SCORE = 3.0
DRIFT_SELECTION_Z_SCORE = 2.0
ROUNDING_TOLERANCE = 1e-9  # equal returns differ by the rounding errors of a cumulative sum


def select_window(finished: np.ndarray, running: np.ndarray, max_size: int) -> np.ndarray:
    """Return the records of the window, or no records while the data does not determine the episode distribution.

    A running episode without a replacement enters with its values so far. If such episodes exceed
    `MAX_CENSORED_FRACTION` of the window or half of its steps, the size is halved, since replacements may be scarce.
    That does not apply to episodes older than every finished one: a smaller window would only omit them at random.

    Args:
        finished: The records of finished episodes.
        running: The records of running episodes, with their values so far.
        max_size: The maximum number of episodes in the window.
    """
    newer_counts = np.searchsorted(-running[:, START_ORDER], -finished[:, START_ORDER])
    shorter_counts = np.searchsorted(running[:, LENGTH], finished[:, LENGTH])
    # The running episodes that started after a finished one and have reached its length: it can replace none of them.
    survivor_counts = np.maximum(newer_counts - shorter_counts, 0)
    size = min(max_size, len(finished))
    while size >= min(MIN_EPISODE_COUNT, max_size):
        selected = finished.take(_select_indices(survivor_counts, size), axis=0)
        censored = running[len(running) - (size - len(selected)) :]
        if len(censored) <= MAX_CENSORED_FRACTION * size and censored[:, LENGTH].sum() <= selected[:, LENGTH].sum():
            return np.concatenate([selected, censored])
        if (censored[:, LENGTH] >= finished[:, LENGTH].max()).sum() > MAX_CENSORED_FRACTION * size:
            break
        size //= 2
    return finished[:0]


def _select_indices(survivor_counts: np.ndarray, size: int) -> list[int]:
    """Select each finished episode, newest first, unless newer episodes fill the window at its final step."""
    indices: list[int] = []
    candidates = np.flatnonzero(survivor_counts < size)
    for index, survivor_count in zip(candidates.tolist(), survivor_counts[candidates].tolist(), strict=True):
        if survivor_count + len(indices) < size:
            indices.append(index)
            if len(indices) == size:
                break
    return indices


def select_recent_window(finished: np.ndarray, running: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return `window`, or a smaller and more recent window if the episode distribution has drifted within it.

    This is Lepski's method: of the windows with successively halved sizes, select the largest that is consistent with
    all smaller ones. Detection has a higher threshold than selection, so that a fixed policy rarely loses episodes.

    Args:
        finished: The records of finished episodes.
        running: The records of running episodes, with their values so far.
        window: The result of `select_window` for these records.
    """
    windows = [window]
    while (size := len(windows[-1]) // 2) >= MIN_EPISODE_COUNT:
        if not len(smaller := select_window(finished, running, size)):
            break
        windows.append(smaller)
    if _is_consistent(windows, DRIFT_DETECTION_Z_SCORE):
        return window
    while not _is_consistent(windows, DRIFT_SELECTION_Z_SCORE):
        del windows[0]
    return windows[0]


def _is_consistent(windows: list[np.ndarray], z_score: float) -> bool:
    """Whether the means of each later window are within `z_score` standard errors, as a subsample of `windows[0]`."""
    largest, *subsamples = (window[:, DRIFT_COLUMNS] for window in windows)
    for subsample in subsamples:
        standard_error = largest.std(0) * np.sqrt(1 / len(subsample) - 1 / len(largest))
        tolerance = z_score * standard_error + ROUNDING_TOLERANCE
        if not np.allclose(subsample.mean(0), largest.mean(0), rtol=ROUNDING_TOLERANCE, atol=tolerance):
            return False
    return True


def prune_records(finished: np.ndarray, max_size: int) -> np.ndarray:
    """Drop records that no future window can select, because `max_size` newer ones are at least as long."""
    lengths = finished[:, LENGTH]
    is_kept = np.ones(len(finished), dtype=bool)
    prefix_size = max_size
    while prefix_size < len(finished):
        is_kept[prefix_size:] = lengths[prefix_size:] > np.partition(lengths[:prefix_size], -max_size)[-max_size]
        prefix_size *= 2
    return finished.compress(is_kept, axis=0)
