import json

import pyarrow as pa
import pyarrow.parquet as pq


def save(path, records):
    """As parquet or JSONL, by the name's ending."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def truths(rows):
    return [row["reward_model"]["ground_truth"] for row in rows]


def questions(rows):
    return [row["prompt"][-1]["content"] for row in rows]
