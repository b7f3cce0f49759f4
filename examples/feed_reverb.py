"""Streams a dataset's windows into a Reverb table, in the form that TF-Agents' replay buffers hold trajectories.

python examples/feed_reverb.py datasets/hopper localhost:8000 --table uniform_table --length 2

Each item is a dict of arrays with `length` rows. TF-Agents' learners for one-step transitions take a length of 2.
"""

import argparse

import reverb
import tree

import rollpack

COLUMNS = ["observations", "actions", "rewards", "discounts", "next_observations", "terminations", "truncations"]
# Without a limit, the writer would queue the whole dataset in memory whenever the server is the slower of the two.
MOST_PENDING_ITEMS = 1000


def feed(data, client, table, length, stride=1):
    """Inserts each window once, and returns their number. No window crosses the end of an episode."""
    count = 0
    # With gamma=1, `discounts` is as TF-Agents has it: 0 after a termination, and 1 otherwise.
    windows = data.windows(256, length=length, stride=stride, columns=COLUMNS, gamma=1.0)
    with client.trajectory_writer(num_keep_alive_refs=1) as writer:
        for batch in windows:
            for row in range(len(batch.pop("mask"))):
                # The whole window goes in as one step of the writer, which spares it a call for each of its rows.
                writer.append(tree.map_structure(lambda array, row=row: array[row], batch))
                writer.create_item(table, 1.0, tree.map_structure(lambda column: column[-1], writer.history))
                writer.flush(block_until_num_items=MOST_PENDING_ITEMS)
                count += 1
    return count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", help="a folder, or hf:OWNER/NAME")
    parser.add_argument("server", help="HOST:PORT of a running Reverb server")
    parser.add_argument("--table", default="uniform_table")
    parser.add_argument("--length", type=int, default=2, help="the number of steps in a window")
    parser.add_argument("--stride", type=int, default=1, help="a window starts every so many steps")
    options = parser.parse_args()
    client = reverb.Client(options.server)
    inserted = feed(rollpack.load(options.dataset), client, options.table, options.length, options.stride)
    print(f"Inserted {inserted:,} windows into {options.table}")
