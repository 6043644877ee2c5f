"""`doomcut collect` and `doomcut run` write a folder with one record for each episode. `run` collects twice:
a *labelled* collection without aborts, on which it calibrates a *cascade* (a scorer and threshold), and then
a *gated* collection that uses it. There the gate *flags* episodes that look doomed and *aborts* them, except
for random *audits*, which run on.

## A run's files

- `episodes/*.parquet`: a row for each episode; after `run`, those of the gated collection. They are written
  every 30 seconds or 32 MB, and on an interruption.
- `summary.json`: the latest [metrics](metrics.md). `metrics.jsonl`: every point logged. `wandb/`: W&B's
  files.
- `cascade.json`: the cascade, with its promise and the conditions that it holds under.
- `run.json`: the config and the conditions.
- `labelled/`: after `run`, the labelled collection, as a run folder of its own.
- `report.html`, `evaluation/`: after `run`, the [report and its data](evaluation.md).
- `earlier/1/`, `earlier/2/`, ...: after a resume that replaced the cascade, the previous gated collection,
  with its cascade and report. Visits then continue from the next multiple of 10⁹.

Episodes, cascades and `run.json` carry a format version, and are written atomically. Nothing is pickled.
"""
