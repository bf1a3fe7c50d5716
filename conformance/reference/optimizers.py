"""The words for what optimizers leave open, which two pages show."""

CHOICES = {
    "mixed_dtypes": "Whether one parameter has another dtype",
    "missing_gradients": "Whether a parameter has no gradient in some steps",
    "zero_rate": "Whether a group's `lr` is 0",
    "unclipped": "Whether a group's `clip` is infinite",
}
CONVENTIONS = {
    "missing_gradient": "With `skip`, a parameter without a gradient keeps its weight, moments and "
    "step number. With `zero`, as in ZeRO, it is stepped with a gradient of zero",
    "master_weights": "Whether the rule runs on a separate copy, from which the model's weight is "
    "rounded",
    "epsilon_place": "Adam's divisor: √v̂ + ε, √(v̂ + ε), or (√v + ε) / √(1 − β₂ᵗ)",
    "epsilon_use": "Adafactor's ε₁ is a `floor` on mean r and on √V, or is `added` to g²",
    "default_epsilon": "ε₁ where the case gives none: the machine epsilon of the parameter's "
    "dtype; 1e-30; or that but for 1e-7 in float16",
    "given_rate": "What Adafactor makes of a given `lr`. `capped`: ρ = min(lr, 1/√t). `scaled`: "
    "ρ = lr. `plain`: α = lr, whatever `scale_parameter` says",
    "decay_rate": "Whether Adafactor multiplies λ by `lr` or by α",
    "momentum_of": "Whether Adafactor's momentum averages the step, or its direction before α",
    "factored_axes": "The `last` two; the first two or else the last two, if longer than "
    "`least_factored`; or the `longest` two, with the columns on the longer or later one",
    "momentum_form": "Whether Muon's buffer gains g or (1 − μ)g. torch's is the average",
}
