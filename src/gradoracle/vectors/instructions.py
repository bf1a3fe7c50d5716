"""What a manifest tells its reader to compute. Plain ASCII, and complete without the docs.

Names in backticks are a case's `arguments`, its `given` tensors or its group's `conventions`.
"""

ABOUT = (
    "For each case of each group, compute the group's operation, which `operations` describes, "
    "from the case's `arguments` and `given` tensors, under the group's `conventions`.",
    'An object {"tensor": NAME, "dtype": ..., "shape": ...} stands for the tensor NAME in the '
    "safetensors file `inputs.file`. Tensors are row-major. Numbers in `arguments` are float64, "
    'and an infinite one is the string "Infinity".',
    "Each rank writes one safetensors file, named `ranks[r].write`, into one folder of your choice."
    " It holds exactly the tensors in `outputs`, by name and shape, and may hold those in "
    "`optional`. The shape [] is a scalar. Where `dtype` is null, any dtype will do.",
    "`formats` names the weakest format that each kind of intermediate may have: `store` for "
    "stored values and `accumulate` for sums. The allowances assume rounding to nearest.",
    "An argument whose name ends in `layout` suggests how to arrange a tensor in memory, to try "
    "strided code. It never changes a result, and you may ignore it.",
    "`ranks[r].expected.file` holds value/NAME and allowance/NAME in float64 for each output, and "
    "for some norm_allowance/NAME. An output is right if each element equals its value (NaN equals "
    "NaN) or lies within its allowance, and the 2-norm of the errors is within norm_allowance. "
    "With `same_on_all_ranks`, all ranks must also hold the same numbers.",
    "To judge the outputs and get a report: gradoracle vectors verify THIS_FOLDER YOUR_FOLDER",
)

_LAYERS = (
    "A layer holds its `inputs`, and `upstream`, the gradient at its output. The first axis of "
    "both counts the N examples. Read them as rows a [N, S, in] and g [N, S, out]. An example's "
    "weight gradient is the sum over S of g a^T, and with `bias` its bias gradient is that of g.",
    "Kind linear: the last axis is the row, and the axes between make up S.",
    "Kind convolution: both are [N, channels, *size], and S counts the output's positions. a is "
    "the patch under the kernel, ordered [channel, *kernel], as `window` slides it. Padding same "
    "puts the odd element after, and valid is none. With `groups`, each block of output channels "
    "meets its own block of input channels. The weight is [out, channels / groups, *kernel].",
)
_EMBEDDING = (
    "Kind embedding: the weight is [`rows`, width], and each g is added to the row that `inputs` "
    "names, unless that is `padding_index`.",
)

PER_EXAMPLE = (
    "Compute each example's gradient of each of `layers`.",
    *_LAYERS,
    *_EMBEDDING,
    "Kind feature-norm: y = (x - mean) / sqrt(mean((x - mean)^2) + `epsilon`) over the last `axes` "
    "axes, with a mean of 0 unless `centered`. The weight's gradient sums y * upstream over the "
    "axes between, and the bias's sums upstream.",
    "Kind channel-norm: the same y, centered, over each of `groups` blocks of channels (null: each "
    "channel) and all positions. Weight and bias are [channels], summed over the positions.",
    "Kind bag: upstream[n] is added to each row in inputs[n, :lengths[n]] of a [`rows`, width] "
    "weight; in `mode` mean, divided by lengths[n].",
    "The gradient of `second_call` is added to layer 0's. With `transposed`, a linear weight is "
    "[in, out]. `sequence_first` changes no result.",
    "grad/l<i>/weight and grad/l<i>/bias hold the N gradients, times N with `mean_loss`. batch/... "
    "is their sum, and alone/... is the last example's, computed as a batch of one; these two are "
    "never multiplied by N.",
)

_SKETCH = (
    *_LAYERS,
    "Take each example's weight gradient G [out, in] of layers[i].layer. With `token_mask`, each "
    "position marked 1 counts as an example instead, in row-major order. With `include_bias`, a "
    "layer's bias gradient is one more column. With `heads`, the rows split into so many equal "
    "blocks l<i>.h<j>; otherwise the one block is l<i>.",
    "sketch/<block> is L G R^T for each example, with the given L = left/<block> and "
    "R = right/<block>; a side with no given matrix stays as it is. If `projection.sides` is flat, "
    "there is only sketch/all: the sum over all blocks of flat/<block> times G read row by row.",
    "alone/... is the same for a batch of the last example alone. batch/l<i>/weight and "
    "batch/l<i>/bias are the plain gradients, summed over all examples and all positions.",
)
_MOMENTS = (
    "Moments of kind adam: divide a gradient by sqrt(V) + e, or by sqrt(V + e) if "
    "`adam_epsilon_place` is inside-root. V is moments.weight or moments.bias, and e is "
    "`adam_epsilon`.",
    "Moments of kind adafactor: with r = moments.row + e and c = moments.col + e, where e is "
    "`adafactor_epsilon`, divide G[i, j] by sqrt(r[i] * c[j] / mean(r)). Divide a bias gradient by "
    "sqrt(moments.bias + `adafactor_bias_epsilon`).",
)
SKETCH = ("Project each example's gradient.", *_SKETCH)
SKETCH_NORMALIZED = (
    "Normalize each example's gradient by layers[i].moments, unless that is null, and only then "
    "add the bias column, split and project it.",
    *_SKETCH,
    *_MOMENTS,
)
NORMALIZE = (
    "Normalize the gradients `weight` [..., out, in] and `bias` [..., out] by `moments`.",
    *_MOMENTS,
    "The argument `epsilon`, unless null, takes the place of each of those conventions.",
    "weight and bias are the results. again/weight and again/bias come from a second call with "
    "the same moments.",
)
CONVERT_MOMENTS = (
    "Moments of kind adam: row and col are the means of the rows and of the columns of "
    "moments.weight.",
    "Moments of kind adafactor: full[i, j] = row[i] * col[j] / mean(row), unless every row is 0.",
    "bias is moments.bias, unchanged.",
)

_OPTIMIZER = (
    "Parameter i starts as w = parameters[i].initial, with moments of zero, and has the settings "
    "groups[parameters[i].group]. Its own `dtype`, unless null, replaces the case's.",
    "At step s, lr is the group's times schedule[s]. Rank r has gradients[s][r], and g is the mean "
    "over ranks, negated with `maximize`. A null gradient skips the parameter, or counts as zeros "
    "if `missing_gradient` is zero. t counts the parameter's own steps from 1.",
    "After each step write w as weight/step<s>/p<i>, and the state likewise once it exists. With "
    "`master_weights`, w is master/..., and weight/... is w rounded to the case's dtype.",
)
ADAM = (
    "Take steps of Adam.",
    *_OPTIMIZER,
    "With `decoupled`, first w *= 1 - lr * `weight_decay`; otherwise g += `weight_decay` * w. With "
    "(b1, b2) = `betas`: first_moment m = b1 m + (1 - b1) g, and second_moment "
    "v = b2 v + (1 - b2) g^2. With `amsgrad`, largest_moment is the largest v so far, and takes "
    "the place of v below.",
    "w -= lr * m / (1 - b1^t) / d. With k = 1 - b2^t and e = `epsilon`, `epsilon_place` sets d: "
    "outside-root is sqrt(v / k) + e, inside-root is sqrt(v / k + e), and before-correction is "
    "(sqrt(v) + e) / sqrt(k). count/p<i> is the last t.",
)
ADAFACTOR = (
    "Take steps of Adafactor.",
    *_OPTIMIZER,
    "A running mean keeps b = 1 - t^`decay_exponent` of its old value. e is `epsilon`, or if that "
    "is null the machine epsilon of the parameter's dtype.",
    "With two axes or more, row_moment r and col_moment c are running means of the mean of g^2 "
    "over the last axis and over the one before, and V[i, j] = r[i] * c[j] / max(mean(r), e) for "
    "each matrix. Otherwise V is second_moment, the running mean of g^2.",
    "U = g / max(sqrt(V), e), and a = max(`least_scale`, RMS(w)) * min(lr, 1 / sqrt(t)). Then "
    "w = (1 - lr * `weight_decay`) w - a * U / max(1, RMS(U) / `clip`). count/p<i> is the last t.",
    "That holds under the default conventions. If `epsilon_use` is added, e is added to g^2 and "
    "bounds nothing. A null `epsilon` is 1e-30 unless `default_epsilon` is machine, but 1e-7 for "
    "float16 if it is tiny-unless-float16. If `given_rate` is scaled, a = max(`least_scale`, "
    "RMS(w)) * lr, and if it is plain, a = lr. If `decay_rate` is step-size, a multiplies "
    "`weight_decay` in place of lr. Ignore a group's other arguments, which keep their defaults. "
    "No case has a momentum, so `momentum_of` changes nothing.",
    "If `factored_axes` is first-or-last, the first two axes take the place of the last two. If "
    "it is longest, the two longest do, and the longer or later one takes that of the last.",
)
MUON = (
    "Take steps of Muon.",
    *_OPTIMIZER,
    "With u = `momentum`, multiply g by 1 - u if `momentum_form` is average. The state momentum is "
    "B = u B + g. M is g + u B with `nesterov`, and otherwise B.",
    "X = M / max(Frobenius norm of M, `epsilon`). With (a, b, c) = `coefficients`, repeat "
    "`iterations` times: A = X X^T, X = a X + (b A + c A^2) X. A tall X is transposed for this.",
    "w = (1 - lr * `weight_decay`) w - lr * k * X. For an [m, n] weight k = sqrt(max(1, m / n)), "
    "or 0.2 * sqrt(max(m, n)) if `lr_rule` is match_rms_adamw.",
)

_TILED = (
    "Data starts with the axes [ranks, K]: rank r runs one pass for each of its K microbatches. "
    "Split each pass into `tiles` tiles of ceil(n / tiles) positions, so the last may be short or "
    "empty. `split` tokens cuts the flattened batch, and sequence cuts every example alike.",
    "A dense layer is x weight^T + bias. Each of `blocks` in turn gives down(f(up(x))), or "
    "down(f(gate(x)) * up(x)) if it has a gate, plus x with `residual`. f is `activation`; the "
    "slope of relu at 0 is 0.",
    "input_grad is `loss_scale` / K times the gradient of each pass's J by its `inputs`, for this "
    "rank. A parameter's gradient, such as grad/block0.up.weight, is the mean of J's gradient over "
    "all passes of all ranks, free of the loss scale. What is frozen has no gradient.",
)
TILED_MLP = (
    "Run an MLP forward and backward in tiles. output is this rank's results, and a pass's "
    "objective is J = sum(`upstream` * output).",
    *_TILED,
)
TILED_DROPOUT = (
    *TILED_MLP,
    "The input of block i's down layer is multiplied by the given mask/block<i> [K, *tokens, "
    "width], and divided by 1 - `dropout`.",
)
TILED_LOSS = (
    "`blocks` turn `inputs` into h. Run `head` and its cross-entropy forward and backward in "
    "tiles. A token's loss is -w * log softmax(head(h))[label], where w is class_weights[label], "
    "or 1 without them, or 0 if the label is `ignore_index` or `mask` is 0.",
    "loss holds, for each pass of this rank, by `reduction`: each token's (none), their sum, or "
    "their sum over the sum of w (mean). If the convention `mean` is filled-tiles or all-tiles, "
    "take that mean in each tile, and average over the tiles with tokens or over all. A mean of "
    "no counted token is `mean_of_nothing`, and has no gradient.",
    "A pass's objective is J = sum(`upstream` * (loss + sum(`other_term` * h))). head_grad/weight "
    "and head_grad/bias are the head's gradients.",
    *_TILED,
)

CLIP_BY_NORM = (
    "norm is the `norm_type`-norm of the elements of all `gradients` together, leaving out nulls.",
    "grad/p<i> is gradients[i] * min(1, `max_norm` / (norm + `epsilon`)).",
)
CLIP_BY_VALUE = ("grad/p<i> is min(max(gradients[i], -`limit`), `limit`), leaving out nulls.",)
CLIP_BY_UNIT = (
    "Clip each of `gradients` that is not null by its weight in `weights`, unit by unit. A unit is "
    "a slice along the first axis, or all of a tensor with fewer than two axes.",
    "With norms of order `norm_type`, L = `factor` * max(norm of the unit's weight, "
    "`least_weight_norm`). A unit's gradient g stays if its norm is under L, and otherwise becomes "
    "g * L / max(norm of g, `least_gradient_norm`).",
    "Return the gradients as grad/p<i>, and the unchanged weights as weight/p<i>.",
)
LONG_NORM = (
    "Lay `pattern` end to end `repeats` times. norm is the `norm_type`-norm of that long vector.",
)
CLIP_PER_EXAMPLE = (
    "Clip each example's gradient, and sum over the examples. The parameters p<i> are those of "
    "`layers` in order, each weight before its bias.",
    *_LAYERS,
    *_EMBEDDING,
    "An example's gradient is multiplied by min(1, c / (its 2-norm + `epsilon`)). The norm is over "
    "all parameters, with c = limits[0]; with `per_layer`, over parameter i, with c = limits[i].",
    "grad/p<i> is the sum. Unless `expected_batch_size` is null, divide by that, and also by "
    "`passes` unless `virtual_steps` is set.",
)

_WINDOWS = (
    "Weights of `shapes` start at zero. windows[s][m][r][i] is the gradient of parameter i on rank "
    "r in microbatch m of step s, and null means zeros. Each is multiplied by `loss_scale` and "
    "divided by K = `microbatches` before it is accumulated. All outputs are free of the scale.",
    "An update is w -= learning_rates[groups[i]] * gradient, and clears the gradient.",
)
CLIPPED_STEPS = (
    "Take training steps with clipping.",
    *_WINDOWS,
    "skipped/step<s> is 1 if a scaled gradient of the step is not finite in the case's dtype on "
    "some rank. Then nothing changes. Otherwise it is 0, and the step goes on as follows.",
    "gradient/step<s>/p<i> is the mean over ranks of the accumulated gradient. An `edit` then "
    "clamps to +-amount, or multiplies by amount, its `parameters`, which gives edited/....",
    "If `clip` is norm, norm/step<s> is the `norm_type`-norm over all parameters, and all are "
    "multiplied by min(1, `limit` / (norm + `epsilon`)). If it is value, each element is clamped "
    "to +-`limit`. grad/... is the result, and weight/... is w after the update.",
)
ACCUMULATE = (
    "Accumulate gradients, and update after the last microbatch of each window.",
    *_WINDOWS,
    "If `short_window` is divided-by-length, a window's own length takes the place of K. Ranks "
    "sync after the last microbatch, and after each m in `early_syncs`: what they hold becomes its "
    "mean over ranks. With `sum_over_ranks`, each gradient counts `world_size` times. Unless null, "
    "`accumulation_dtype` and `communication_dtype` are the weakest formats for those two sums.",
    "With `scheduled`, every learning rate is multiplied by 1 + n / 4. n starts at 0, and grows "
    "after each update by 1, or by `world_size` if `scheduler_steps` is one-per-rank.",
    "After each microbatch: synced/step<s>/micro<m>/p<i>, or local/... where there is no sync, is "
    "the gradient held before any update. weight/... is w after any update, and "
    "lr/step<s>/micro<m> is the multiplier that the next update will use.",
)

_KRONECKER = (
    *_LAYERS,
    "A gradient V is a matrix [out, in], with any bias as its last column. In the factor A, a "
    "grouped convolution's patches are averaged over the groups.",
)
_CURVATURE = (
    *_KRONECKER,
    "`logits` z is [N, T, classes]. With p = z, softmax(z) or sigmoid(z) for the `loss` "
    "squared-error, cross-entropy or binary-cross-entropy, `fisher` sets the signals d, each "
    "[N, T, classes]. empirical: p - `targets`, times 2 for the squared error. sampled: the same "
    "for each of the given targets[k]. exact: for each class c with unit vector e, sqrt(2) e, "
    "sqrt(p[c]) (e - p) or sqrt(p (1 - p)) e, by the loss.",
    "For branches[i], each signal gives the rows g[n, s] = (d[n, s mod T] `readout`) * "
    "upstream[n, s]. If `sharing` is reduce, the factors use the mean of a and the sum of g over "
    "S. `covered` says whether the weight and the bias take part. If both do and `joint_bias` is "
    "set, a gets a last element 1; otherwise the bias is a block of its own, with A = [[1]].",
    "A/l<i> is the mean of a a^T over all rows. G/l<i> is the sum of g g^T over all rows and "
    "signals, divided by `samples`, and with `mean` also by N * T, times the classes unless the "
    "loss is cross-entropy. If `fisher` is identity, G is the identity. The data arrives in "
    "batches of `batch_sizes`, which changes no result.",
    "The outputs .../first/... and .../again/... come from two calls with each V in `vectors`. "
    "trace and norm are the trace and Frobenius norm of the whole block-diagonal matrix.",
)
KFAC_CURVATURE = (
    "Build a Kronecker-factored curvature matrix, multiply by it and solve with it.",
    *_CURVATURE,
    "product is G V A. With the `damping_rule` exact, solve is the X with G X A + `damping` X = V. "
    "With factored, it is (G + y I)^-1 V (A + x I)^-1, where `damping` is x = y or the pair "
    "(x, y). With pi, x = q sqrt(`damping`) and y = sqrt(`damping`) / q, each at least "
    "`least_damping`, where q^2 is A's mean diagonal over G's; for a layer without a covered "
    "weight, y = `damping`. Under these two rules a bias on its own gets (G + y I)^-1 V.",
)
EKFAC_CURVATURE = (
    "Build an eigenvalue-corrected Kronecker-factored matrix, multiply by it and solve with it.",
    *_CURVATURE,
    "The given P = basis/A/l<i> and Q = basis/G/l<i> hold eigenvectors in columns; a bias on its "
    "own has P = [[1]]. E = eigenvalues/l<i> is the sum, over examples and signals, of the squared "
    "elements of Q^T D P, divided as G is. D is the example's gradient, the sum over S of g a^T; "
    "if `grouped_correction` is averaged, with the patches of A.",
    "product is Q ((Q^T V P) * E) P^T, and solve has 1 / (E + `damping`) in place of E.",
)
KFAC_STEPS = (
    "Run `steps` under a K-FAC preconditioner. Pass p gives rank r the examples from "
    "p.examples[r][0] to before p.examples[r][1], of every layer. Only passes whose `action` is "
    "train count, and a reset drops the step's earlier passes. If `unpaired_forward` is counted, "
    "a forward pass counts in A too. `loss_scale` multiplies g, and no output may show it.",
    *_KRONECKER,
    "At step t, each of `hyperparameters` is values[0] (constant), values[t] (callable) or the "
    "product of values[0] to values[t] (scheduler), where an interval drops its fraction after "
    "each multiplication.",
    "If `factor_interval` divides t, each factor F becomes `decay` * F + (1 - `decay`) * M. M is "
    "the plain mean, over ranks and passes, of a pass's mean of a a^T for A, or of g g^T for G. "
    "With a bias, a gets a last element 1. F starts as the identity, or as the first M if "
    "`history_start` is first-batch. If `convolution_scale` is not rows, a convolution's M is "
    "also divided by S^2. Write A/step<t>/l<i> and G/step<t>/l<i>.",
    "If `inverse_interval` divides t, the solver then takes over the current A, G and `damping`. "
    "A step whose `resume` is decompose also does that before its passes, and one whose `resume` "
    "is no-factors starts the factors anew.",
    "plain/step<t>/l<i> is V, summed over the train passes and averaged over ranks. X solves "
    "G X A + damping X = V; the `method` eigen uses the current step's damping, and inverse takes "
    "X = (G + damping I)^-1 V (A + damping I)^-1.",
    "grad/step<t>/l<i> is X * min(1, sqrt(`kl_clip` / |`lr`^2 * sum(X * V)|)), with the sum over "
    "all layers. Those in `skipped` have no factors, stay out of that sum, and keep V.",
    "`factor_dtype` (null: the case's) and `inverse_dtype` are the weakest formats for the factors "
    "and the solver. `checkpointed`, `update_in_hook` and `workers` change no result.",
)
