"""Prints step time and peak memory for each quarter of a long run, to check that they are stable.

python -m rlseg.train --gin_file demo.gin --gin_param MAX_STEPS=20000 --run_dir runs/long
python -m benchmarks.endurance runs/long
"""

import statistics
import sys
from pathlib import Path

from rlseg.runs.metrics_log import read_lines

if __name__ == "__main__":
    records = [
        record
        for record in read_lines(Path(sys.argv[1], "metrics.jsonl"))
        if record["split"] == "train"
    ]
    for quarter in range(4):
        quarter_records = records[quarter * len(records) // 4 : (quarter + 1) * len(records) // 4]
        milliseconds = 1000 * statistics.median(
            record["speed/step_seconds"] for record in quarter_records
        )
        peak_gigabytes = quarter_records[-1]["speed/peak_memory_gb"]
        step = quarter_records[-1]["step"]
        print(f"to step {step:6}: {milliseconds:.1f} ms per step, peak {peak_gigabytes:.3f} GB")
