"""A runtime that follows a manifest's words. It shares no code with gradoracle.

It reads the files byte by byte, as C++ would, and has linear layers only.
"""

import json
import struct

import ml_dtypes
import numpy as np

CODES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64"}


def read(path):
    data = path.read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    return {
        name: np.frombuffer(
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
            CODES[entry["dtype"]],
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
    }


def write(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        code = next(code for code, dtype in CODES.items() if dtype == values.dtype.name)
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": code, "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def run(folder, outputs):
    outputs.mkdir(exist_ok=True)
    for group in json.loads((folder / "manifest.json").read_text())["groups"]:
        for case in group["cases"]:
            tensors = read(folder / case["inputs"]["file"])
            arguments = resolve(case["arguments"] | case["given"], tensors)
            for rank, files in enumerate(case["ranks"]):
                with np.errstate(all="ignore"):
                    made = OPERATIONS[group["operation"]](arguments, group["conventions"], rank)
                asked = {
                    each["name"]: np.asarray(made[each["name"]], each["dtype"] or "float64")
                    for each in case["outputs"]
                }
                write(outputs / files["write"], asked)


def resolve(data, tensors):
    if isinstance(data, dict) and "tensor" in data:
        values = tensors[data["tensor"]]
        assert (values.dtype.name, list(values.shape)) == (data["dtype"], data["shape"])
        return values if data["dtype"] == "int64" else values.astype(np.float64)
    if isinstance(data, dict):
        return {key: resolve(value, tensors) for key, value in data.items()}
    if isinstance(data, list):
        return [resolve(value, tensors) for value in data]
    return np.inf if data == "Infinity" else data


def rows(layer):
    return (x.reshape(len(x), -1, x.shape[-1]) for x in (layer["inputs"], layer["upstream"]))


def with_ones(a):
    return np.concatenate([a, np.ones_like(a[..., :1])], -1)


def normalized(weight, bias, moments, conventions):
    if moments["kind"] == "adam":
        e, inside = conventions["adam_epsilon"], conventions["adam_epsilon_place"] == "inside-root"

        def root(v):
            return np.sqrt(v + e) if inside else np.sqrt(v) + e

        return weight / root(moments["weight"]), None if bias is None else bias / root(
            moments["bias"]
        )
    r, c = (moments[name] + conventions["adafactor_epsilon"] for name in ("row", "col"))
    if bias is not None:
        bias = bias / np.sqrt(moments["bias"] + conventions["adafactor_bias_epsilon"])
    return weight / np.sqrt(np.outer(r, c) / r.mean()), bias


def sketch(case, conventions, rank):
    made, mask = {}, case["token_mask"]
    for i, part in enumerate(case["layers"]):
        a, g = rows(part["layer"])
        made[f"batch/l{i}/weight"] = np.einsum("nso,nsi->oi", g, a)
        made[f"batch/l{i}/bias"] = g.sum((0, 1))
        if mask is not None:
            a, g = a[mask == 1][:, None], g[mask == 1][:, None]
        weight = np.einsum("nso,nsi->noi", g, a)
        bias = g.sum(1) if case["include_bias"] and part["layer"]["bias"] else None
        if part["moments"]:
            weight, bias = normalized(weight, bias, part["moments"], conventions)
        if bias is not None:
            weight = np.concatenate([weight, bias[..., None]], -1)
        for j, block in enumerate(np.split(weight, part["heads"] or 1, 1)):
            name = f"l{i}.h{j}" if part["heads"] else f"l{i}"
            if f"flat/{name}" in case:
                share = block.reshape(len(block), -1) @ case[f"flat/{name}"].T
                made["sketch/all"] = made.get("sketch/all", 0) + share
            else:
                left = case.get(f"left/{name}", np.eye(block.shape[1]))
                right = case.get(f"right/{name}", np.eye(block.shape[2]))
                made[f"sketch/{name}"] = left @ block @ right.T
    last = 1 if mask is None else mask[-1].sum()
    return made | {f"alone/{n[7:]}": v[-last:] for n, v in made.items() if n.startswith("sketch/")}


def adam(case, conventions, rank):
    made = {}
    for i, parameter in enumerate(case["parameters"]):
        group = case["groups"][parameter["group"]]
        (b1, b2), w, m, v, most, t = group["betas"], parameter["initial"], 0, 0, 0, 0
        for s, by_rank in enumerate(parameter["gradients"]):
            if by_rank is not None:
                lr, t = group["lr"] * case["schedule"][s], t + 1
                g = by_rank.mean(0) * (-1 if case["maximize"] else 1)
                if case["decoupled"]:
                    w = w * (1 - lr * group["weight_decay"])
                else:
                    g = g + group["weight_decay"] * w
                m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
                most = np.maximum(most, v) if case["amsgrad"] else v
                w = w - lr * m / (1 - b1**t) / (np.sqrt(most / (1 - b2**t)) + group["epsilon"])
            state = {"weight": w, "first_moment": m, "second_moment": v, "largest_moment": most}
            made |= {f"{name}/step{s}/p{i}": value for name, value in state.items()}
        made[f"count/p{i}"] = t
    return made


ACTIVATIONS = {
    "identity": lambda z: (z, np.ones_like(z)),
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "tanh": lambda z: (np.tanh(z), 1 / np.cosh(z) ** 2),
    "silu": lambda z: (z * (s := 1 / (1 + np.exp(-z))), s * (1 + z * (1 - s))),
}


def mlp(case, conventions, rank):
    def dense(layer, x):
        return x @ layer["weight"].T + (0 if layer["bias"] is None else layer["bias"])

    def back(i, name, x, g):
        flat_x, flat_g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1]) / (ranks * k)
        made[f"grad/block{i}.{name}.weight"] = flat_g.T @ flat_x
        made[f"grad/block{i}.{name}.bias"] = flat_g.sum(0)
        return g @ case["blocks"][i][name]["weight"]

    x, tape = case["inputs"], []
    ranks, k = x.shape[:2]
    for i, block in enumerate(case["blocks"]):
        keep = case.get(f"mask/block{i}", 1) / (1 - case["dropout"])
        f, slope = ACTIVATIONS[block["activation"]](dense(block["gate"] or block["up"], x))
        up = dense(block["up"], x) if block["gate"] else 1
        tape.append((i, block, x, keep, f, slope, up))
        x = dense(block["down"], f * up * keep) + (x if block["residual"] else 0)
    made, g = {"output": x[rank]}, case["upstream"]
    for i, block, x, keep, f, slope, up in reversed(tape):
        inner = back(i, "down", f * up * keep, g) * keep
        below = back(i, "gate" if block["gate"] else "up", x, inner * up * slope)
        below += back(i, "up", x, inner * f) if block["gate"] else 0
        g = below + (g if block["residual"] else 0)
    return made | {"input_grad": g[rank] * case["loss_scale"] / k}


def clipped(gradients, limit, norm_type, conventions):
    norm = np.linalg.norm(np.concatenate([[0], *gradients], axis=None), norm_type)
    return norm, [g * min(1, limit / (norm + conventions["epsilon"])) for g in gradients]


def clip_by_norm(case, conventions, rank):
    present = {f"grad/p{i}": g for i, g in enumerate(case["gradients"]) if g is not None}
    norm, after = clipped(present.values(), case["max_norm"], case["norm_type"], conventions)
    return dict(zip(present, after, strict=True)) | {"norm": norm}


def by_rank(case, microbatch):
    """For each parameter, [ranks, *shape]."""
    return [
        np.stack([np.zeros(shape) if own[i] is None else own[i] for own in microbatch])
        for i, shape in enumerate(case["shapes"])
    ]


def named(prefix, tensors):
    return {f"{prefix}/p{i}": tensor for i, tensor in enumerate(tensors)}


def descended(case, weights, gradients, multiplier=1):
    rates = [case["learning_rates"][group] * multiplier for group in case["groups"]]
    return [w - lr * g for w, lr, g in zip(weights, rates, gradients, strict=True)]


def clipped_steps(case, conventions, rank):
    made, weights = {}, [np.zeros(shape) for shape in case["shapes"]]
    k, largest = case["microbatches"], float(ml_dtypes.finfo(case["dtype"]).max)
    for s, window in enumerate(case["windows"]):
        parts = [np.stack(p) / k for p in zip(*(by_rank(case, m) for m in window), strict=True)]
        skipped = not all((abs(p * case["loss_scale"]) <= largest).all() for p in parts)
        if not skipped:
            gradients = [p.sum(0).mean(0) for p in parts]
            made |= named(f"gradient/step{s}", gradients)
            for i in (edit := case["edit"] or {"parameters": ()})["parameters"]:
                g, amount = gradients[i], edit["amount"]
                gradients[i] = g.clip(-amount, amount) if edit["kind"] == "clamp" else g * amount
            made |= named(f"edited/step{s}", gradients)
            if case["clip"] == "norm":
                norm, gradients = clipped(gradients, case["limit"], case["norm_type"], conventions)
                made[f"norm/step{s}"] = norm
            elif case["clip"] == "value":
                gradients = [g.clip(-case["limit"], case["limit"]) for g in gradients]
            made |= named(f"grad/step{s}", gradients)
            weights = descended(case, weights, gradients)
        made |= named(f"weight/step{s}", weights) | {f"skipped/step{s}": skipped}
    return made


def accumulate(case, conventions, rank):
    made, weights, n = {}, [np.zeros(shape) for shape in case["shapes"]], 0
    for s, window in enumerate(case["windows"]):
        held, ranks = [0] * len(weights), len(window[0])
        k = case["microbatches"] if conventions["short_window"] == "divided-by-k" else len(window)
        share = (ranks if case["sum_over_ranks"] else 1) / k
        for m, microbatch in enumerate(window):
            at, last = f"step{s}/micro{m}", m == len(window) - 1
            held = [h + g * share for h, g in zip(held, by_rank(case, microbatch), strict=True)]
            if syncs := last or m in case["early_syncs"]:
                held = [np.broadcast_to(h.mean(0), h.shape) for h in held]
            own = [h[rank] for h in held]
            made |= named(f"{'synced' if syncs else 'local'}/{at}", own)
            if last:
                weights = descended(case, weights, own, 1 + n / 4)
                n += case["scheduled"]
            made |= named(f"weight/{at}", weights) | {f"lr/{at}": 1 + n / 4}
    return made


def moment(x):
    flat = x.reshape(-1, x.shape[-1])
    return flat.T @ flat / len(flat)


def solved(a, g, v, damping):
    matrix = np.kron(g, a) + damping * np.eye(len(a) * len(g))
    return np.linalg.solve(matrix, v.reshape(-1, len(matrix)).T).T.reshape(v.shape)


def inverse(factor, damping):
    return np.linalg.inv(factor + damping * np.eye(len(factor)))


def kfac_steps(case, conventions, rank):
    def setting(name):
        schedule = case["hyperparameters"][name]
        value = schedule["values"][t if schedule["kind"] == "callable" else 0]
        for factor in schedule["values"][1 : t + 1] if schedule["kind"] == "scheduler" else ():
            value = int(value * factor) if "interval" in name else value * factor
        return value

    made, factors = {}, {}
    for t, step in enumerate(case["steps"]):
        if step["resume"] == "decompose":
            solver, old_damping = dict(factors), setting("damping")
        factors = {} if step["resume"] == "no-factors" else factors
        passes, plain = [], {}
        for one in step["passes"]:
            passes = [] if one["action"] == "reset" else passes + [one] * (one["action"] == "train")
        ranges = [slice(*ends) for one in passes for ends in one["examples"]]
        for i, layer in enumerate(case["layers"]):
            a, g = rows(layer)
            a = with_ones(a) if layer["bias"] else a
            total = sum(np.einsum("nso,nsi->oi", g[r], a[r]) for r in ranges)
            plain[i] = total / len(passes[0]["examples"])
            for side, x in (("A", a), ("G", g)) if t % setting("factor_interval") == 0 else ():
                new = np.mean([moment(x[r]) for r in ranges], 0)
                old = factors.get((side, i), np.eye(len(new)))
                factors[side, i] = setting("decay") * old + (1 - setting("decay")) * new
        if t % setting("inverse_interval") == 0:
            solver, old_damping = dict(factors), setting("damping")
        damping = setting("damping") if case["method"] == "eigen" else old_damping
        results = {
            i: inverse(solver["G", i], damping) @ v @ inverse(solver["A", i], damping)
            if case["method"] == "inverse"
            else solved(solver["A", i], solver["G", i], v, damping)
            for i, v in plain.items()
            if i not in case["skipped"]
        }
        total = abs(setting("lr") ** 2 * sum((x * plain[i]).sum() for i, x in results.items()))
        scale = min(1, np.sqrt(setting("kl_clip") / total))
        made |= {f"{side}/step{t}/l{i}": factor for (side, i), factor in factors.items()}
        for i, v in plain.items():
            made[f"plain/step{t}/l{i}"] = v
            made[f"grad/step{t}/l{i}"] = results[i] * scale if i in results else v
    return made


def signals(case):
    z, loss = case["logits"], case["loss"]
    exp = np.exp(z - z.max(-1, keepdims=True))
    p = {"squared-error": z, "cross-entropy": exp / exp.sum(-1, keepdims=True)}.get(
        loss, 1 / (1 + np.exp(-z))
    )
    if case["fisher"] != "exact":
        targets = case["targets"].reshape(-1, *z.shape)
        return (p - targets) * (2 if loss == "squared-error" else 1)
    units = np.eye(z.shape[-1])
    if loss == "cross-entropy":
        return np.array([np.sqrt(p[..., c, None]) * (e - p) for c, e in enumerate(units)])
    root = np.full(z.shape, 2**0.5) if loss == "squared-error" else np.sqrt(p * (1 - p))
    return np.array([root * e for e in units])


def curvature(case, conventions, rank):
    made, trace, squares, damping = {}, 0, 0, case["damping"]
    n, terms, classes = case["logits"].shape
    divisor = case["samples"]
    if case["mean"]:
        divisor *= n * terms * (1 if case["loss"] == "cross-entropy" else classes)
    for i, branch in enumerate(case["branches"]):
        has_weight = branch["covered"] in ("all", "weight")
        has_bias = branch["layer"]["bias"] and branch["covered"] in ("all", "bias")
        if not (has_weight or has_bias):
            continue
        joint = has_weight and has_bias and case["joint_bias"]
        a, upstream = rows(branch["layer"])
        a = with_ones(a) if joint else a
        g = (signals(case) @ branch["readout"])[:, :, np.arange(a.shape[1]) % terms] * upstream
        reduced = case["sharing"] == "reduce"
        flat = (g.sum(2) if reduced else g).reshape(-1, g.shape[-1])
        big_g = np.eye(g.shape[-1]) if case["fisher"] == "identity" else flat.T @ flat / divisor
        big_a = moment(a.mean(1) if reduced else a)
        made |= {f"A/l{i}": big_a, f"G/l{i}": big_g}
        x, y = damping if isinstance(damping, list) else (damping, damping)
        if case["damping_rule"] == "pi" and has_weight:
            q = np.sqrt(big_a.diagonal().mean() / big_g.diagonal().mean())
            x, y = np.maximum([q * x**0.5, x**0.5 / q], case["least_damping"])
        blocks = [(a, big_a, case.get(f"basis/A/l{i}"), x)] * has_weight
        blocks += [(with_ones(a)[..., -1:], np.eye(1), np.eye(1), 0)] * (has_bias and not joint)
        vectors = np.split(branch["vectors"], [len(blocks[0][1])], -1)
        parts = []
        for (own, own_a, p, x), v in zip(blocks, vectors, strict=False):
            if case["corrected"]:
                q = case[f"basis/G/l{i}"]
                e = ((q.T @ np.einsum("knso,nsi->knoi", g, own) @ p) ** 2).sum((0, 1)) / divisor
                product, solve = (q @ ((q.T @ v @ p) * w) @ p.T for w in (e, 1 / (e + damping)))
            else:
                e = np.outer(np.linalg.eigvalsh(big_g), np.linalg.eigvalsh(own_a))
                product = solve = big_g @ v @ own_a
                if case["damping_rule"] == "exact":
                    solve = solved(own_a, big_g, v, damping)
                elif case["damping_rule"] and np.isfinite([x, y]).all():
                    solve = inverse(big_g, y) @ v @ inverse(own_a, x)
            trace, squares = trace + e.sum(), squares + (e**2).sum()
            parts.append((e, product, solve))
        e, product, solve = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
        made[f"eigenvalues/l{i}"] = e
        for call in ("first", "again"):
            made |= {f"product/{call}/l{i}": product, f"solve/{call}/l{i}": solve}
    return made | {"trace": trace, "norm": np.sqrt(squares)}


OPERATIONS = {
    "sketch_gradients": sketch,
    "sketch_normalized": sketch,
    "adam_steps": adam,
    "tiled_mlp": mlp,
    "tiled_dropout": mlp,
    "tiled_mlp_step": mlp,
    "clip_by_norm": clip_by_norm,
    "clipped_steps": clipped_steps,
    "edited_steps": clipped_steps,
    "kfac_curvature": curvature,
    "ekfac_curvature": curvature,
    "kfac_first_step": kfac_steps,
    "kfac_steps": kfac_steps,
    "accumulate": accumulate,
}
