"""## Methods

`expected` and `certified` give each turn a *priority*, and flag an episode as doomed at the first turn whose
priority passes one threshold:

```text
priority = log E[tokens still to come] - log P(success)
```

Both terms are generalised linear models of the score's rank, its history, the turn and the tokens so far, so
the scale of a score does not matter. The scorer `combined` forecasts both terms itself. With `cost="total"`,
every method counts prefilled tokens too, which suits long observations and short actions.

- **`expected`**, the default, meets the recall on average over calibrations, so one cascade may fall short.
  It uses conformal risk control: it takes the most aggressive threshold with
  `lost <= (1 - recall) * successes - recall * G` on the calibration part. It needs
  `recall * G / (1 - recall)` successes there, which is 9 at a recall of 0.9 and G = 1.
- **`certified`** meets the recall with probability 1 - `delta`, and saves less because it needs a margin.
  With G = 1 it uses the exact binomial test. Otherwise each sample gives
  `D = (successes kept - recall * successes) / G`, and a threshold passes if the product of `1 + b * D`,
  averaged over eight fixed bets b, reaches 1 / `delta`. That holds however a task's rollouts are correlated.
- **`paper`** is the published method, and promises nothing.
"""
