"""One layer under `parallelize_module`, and the cross-entropy under `loss_parallel`."""

from typing import Any

from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.functional import cross_entropy

from gradoracle.backends import Context
from gradoracle.backends.kit.mesh_network import LoneLayer
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.torch.mesh_loop import device_mesh
from gradoracle.backends.torch.tensor_parallel import Plan
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase


def parallel_layer(case: ParallelLayerCase, context: Context) -> dict[str, Any]:
    model, mesh = LoneLayer(case, context), device_mesh(case.mesh, context)
    plan, inputs = Plan(mesh, case, case.upstream.shape[1]), model.inputs()
    given, leaving = plan.stream, plan.stream
    if case.style == "column":
        leaving = Replicate()
        plan.column(model.layer, leaving, plan.is_local)
    elif case.style == "block":
        plan.split(model.layer, case.shared_size)
    else:
        given = Replicate()
        plan.row(model.layer, given)
    whole = DTensor.from_local(inputs, mesh, [Replicate()]).redistribute(placements=[given])
    output = model(whole.to_local() if plan.is_local else whole)
    if not isinstance(output, DTensor):
        output = DTensor.from_local(output, mesh, [leaving])
    output = output.full_tensor()
    output.backward(to_tensor(case.upstream, case.dtype, context))
    outputs = {f"grad/{name}": weight.grad for name, weight in model.trained().items()}
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return {"output": output, **outputs} | (
        {"input_grad": inputs.grad} if case.has_input_gradient else {}
    )


def parallel_loss(case: ParallelLossCase, context: Context) -> dict[str, Any]:
    mesh, labels = device_mesh(case.mesh, context), to_tensor(case.labels, "int64", context)
    whole, upstream = (to_tensor(v, case.dtype, context) for v in (case.logits, case.upstream))
    weights = (
        None if case.class_weights is None else to_tensor(case.class_weights, case.dtype, context)
    )
    by_position = case.options.get("logits_shape") == "classes-first"
    if by_position:
        whole, labels = whole.T[None].contiguous(), labels[None]
    logits = distribute_tensor(whole, mesh, [Shard(1)]).requires_grad_()
    with loss_parallel():
        loss: Any = cross_entropy(logits, labels, weights, reduction=case.reduction)
        loss = loss.to_local().view(upstream.shape)
        loss.backward(upstream)
    gradient: Any = logits.grad
    gradient = gradient.full_tensor()
    return {"loss": loss, "logits_grad": gradient[0].T if by_position else gradient}
