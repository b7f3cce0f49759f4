"""The recorder, which gets an episode a step at a time, against the writer that gets it whole."""

import numpy as np
import synthetic
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

from rollpack.collectors.recorder import Recorder
from rollpack.collectors.seeds import EpisodeStart


@settings(max_examples=40)
@given(synthetic.any_layout, st.lists(st.sampled_from([1, 2, 15, 16, 17, 257]), min_size=1, max_size=3))
def test_steps_of_several_lanes_become_the_episodes_that_they_came_from(layout, lengths):
    random, recorder = np.random.default_rng(0), Recorder(layout, len(lengths), "gzip")
    episodes = [synthetic.random_episode(layout, length, random) for length in lengths]
    states = [path for path, column in layout.columns.items() if column.extra_row]
    for lane, arrays in enumerate(episodes):
        recorder.begin(lane, EpisodeStart(lane, 7, 0), {path: np.asarray(arrays[path][0]) for path in states})

    for step in range(max(lengths)):
        lanes = [lane for lane, length in enumerate(lengths) if step < length]
        rows = {path: step + 1 if path in states else step for path in layout.columns}
        columns = {path: np.array([episodes[lane][path][row] for lane in lanes]) for path, row in rows.items()}
        recorder.record(np.array(lanes), columns, None)
        for lane in lanes:
            if step == lengths[lane] - 1:
                arrays = episodes[lane]
                found = recorder.finish(lane, arrays["terminations"][-1], arrays["truncations"][-1])
                expected = synthetic.encoded(layout, lane, arrays, "gzip")
                assert_same(found.arrays, expected.arrays)
                assert (found.digest, found.score) == (expected.digest, expected.score)
                assert found.images.keys() == expected.images.keys()
                assert all(list(found.images[path]) == list(chunks) for path, chunks in expected.images.items())
