"""kronfluence's factors and influence scores, through its `Analyzer`."""

import gc
import logging
import tempfile
from typing import Any

import torch
from kronfluence.analyzer import Analyzer, prepare_model
from kronfluence.arguments import FactorArguments, ScoreArguments
from kronfluence.task import Task
from kronfluence.utils.exceptions import UnsupportableModuleError
from torch.utils.data import TensorDataset

from gradoracle.backends import Context
from gradoracle.backends.kit.influence import InfluenceModel
from gradoracle.backends.kit.tensors import to_tensor, torch_dtype
from gradoracle.cases import Observation, Variant
from gradoracle.cases.kfac_influence import InfluenceCase
from gradoracle.errors import Unsupported

_SIDES = {"A": "activation", "G": "gradient"}
_FACTOR_DTYPES = ("activation_covariance", "gradient_covariance", "per_sample_gradient", "lambda")
_SCORE_DTYPES = ("per_sample_gradient", "precondition", "score")
_NAME = "case"


class _Task(Task):  # type: ignore[misc]
    def __init__(self, case: InfluenceCase, context: Context) -> None:
        self._case = case
        self._context = context
        self.enable_post_process_per_sample_gradient = case.gradient_factor != 1

    def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
        return model(batch[0].tolist(), self._case.sampled if sample else None)

    def compute_measurement(self, batch: Any, model: Any) -> Any:
        return model(batch[0].tolist(), self._case.measured)

    def get_influence_tracked_modules(self) -> list[str] | None:
        return _names(self._case) if self._case.options.get("by_name") else None

    def get_attention_mask(self, batch: Any) -> Any:
        case = self._case
        if case.mask is None:
            return None
        mask = to_tensor(case.mask[batch[0].tolist()], "int64", self._context)
        modules = zip(_names(case), case.modules, strict=True)
        by_name = {name: mask for name, calls in modules if case.is_masked(calls[0])}
        return by_name if case.options.get("by_name") else mask

    def post_process_per_sample_gradient(self, module_name: str, gradient: Any) -> Any:
        return gradient * self._case.gradient_factor


def _names(case: InfluenceCase) -> list[str]:
    return [f"layers.{i}" for i in range(len(case.modules))]


def _dtypes(case: InfluenceCase, names: tuple[str, ...]) -> dict[str, torch.dtype]:
    """The cell's dtype, and a wider one for what the option `wider` names."""
    wider = torch.float32 if case.dtype in ("bfloat16", "float16") else torch.float64
    chosen = case.options.get("wider")
    return {f"{n}_dtype": wider if chosen in (n, "all") else torch_dtype(case.dtype) for n in names}


def _partitions(case: InfluenceCase, prefix: str = "", limit: int | None = None) -> dict[str, int]:
    """It refuses more of them than there are examples or modules."""
    most = {"data": min(limit or case.examples, case.examples), "module": len(case.modules)}
    return {
        f"{prefix}{kind}_partitions": min(
            int(str(case.options.get(f"{kind}_partitions", 1))), count
        )
        for kind, count in most.items()
    }


def _decomposition_dtype(case: InfluenceCase) -> torch.dtype:
    narrow = case.options.get("narrow_decomposition") and case.dtype != "float64"
    return torch.float32 if narrow else torch.float64


def _factor_arguments(case: InfluenceCase) -> Any:
    options = case.options
    return FactorArguments(
        strategy=case.approximation,
        use_empirical_fisher=case.sampled is None,
        has_shared_parameters="shared-module" in case.traits
        or bool(options.get("says_shared") and not case.per_token),
        covariance_max_examples=case.factor_examples,
        lambda_max_examples=case.eigenvalue_examples,
        eigendecomposition_dtype=_decomposition_dtype(case),
        use_iterative_lambda_aggregation=bool(options.get("save_memory")),
        offload_activations_to_cpu=bool(options.get("save_memory")),
        **_partitions(case, "covariance_", case.factor_examples),
        **_partitions(case, "lambda_", case.eigenvalue_examples),
        **_dtypes(case, _FACTOR_DTYPES),
    )


def _score_arguments(case: InfluenceCase) -> Any:
    return ScoreArguments(
        damping_factor=case.damping,
        offload_activations_to_cpu=bool(case.options.get("save_memory")),
        compute_per_module_scores=case.per_module,
        compute_per_token_scores=case.per_token,
        query_gradient_accumulation_steps=case.options.get("query_batches", 1),
        query_gradient_low_rank=case.query_rank,
        use_full_svd=True,
        query_gradient_svd_dtype=_decomposition_dtype(case),
        aggregate_query_gradients=case.summed_queries,
        aggregate_train_gradients=case.summed_examples,
        use_measurement_for_self_influence=case.score == "self-measured",
        **_partitions(case),
        **_dtypes(case, _SCORE_DTYPES),
    )


def _scores(analyzer: Any, case: InfluenceCase) -> dict[str, Any]:
    training, queries = map(
        TensorDataset, torch.arange(len(case.measured)).tensor_split([case.examples])
    )
    # Without a batch size, it tries passes until one fits into memory.
    fitting_size = None if case.options.get("batch_size_search") else case.batch_size
    analyzer.fit_all_factors(_NAME, training, fitting_size, factor_args=_factor_arguments(case))
    settings = {
        "train_dataset": training,
        "per_device_train_batch_size": case.batch_size,
        "score_args": _score_arguments(case),
    }
    if case.score == "pairwise":
        settings |= {"query_dataset": queries, "per_device_query_batch_size": case.batch_size}
        analyzer.compute_pairwise_scores(_NAME, _NAME, **settings)
        scores = analyzer.load_pairwise_scores(_NAME)
    else:
        analyzer.compute_self_scores(_NAME, _NAME, **settings)
        scores = analyzer.load_self_scores(_NAME)
    if not case.per_module:
        return {"score/all": scores["all_modules"]}
    return {f"score/l{i}": scores[name] for i, name in enumerate(_names(case))}


def _estimates(analyzer: Any, case: InfluenceCase) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs and the bases. It stores sums, with their counts apart."""
    outputs, bases = {}, {}
    sums, eigen = analyzer.load_covariance_matrices(_NAME), analyzer.load_eigendecomposition(_NAME)
    squares = analyzer.load_lambda_matrices(_NAME)
    for i, name in enumerate(_names(case)):
        for side, word in _SIDES.items() if sums else ():
            count = sums[f"num_{word}_covariance_processed"][name]
            outputs[f"{side}/l{i}"] = sums[f"{word}_covariance"][name].double() / count
            bases[f"basis/{side}/l{i}"] = eigen[f"{word}_eigenvectors"][name]
            if case.approximation == "kfac":
                outputs[f"spectrum/{side}/l{i}"] = eigen[f"{word}_eigenvalues"][name]
        if squares:
            count = squares["num_lambda_processed"][name]
            outputs[f"eigenvalues/l{i}"] = squares["lambda_matrix"][name].double() / count
    return outputs, bases


def influence(case: InfluenceCase, context: Context) -> Observation:
    task = _Task(case, context)
    model = prepare_model(InfluenceModel(case, context), task)
    # It collects garbage after each stage. This spares it the objects of all imported libraries.
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"log_level": logging.ERROR, "disable_tqdm": True}
        analyzer = Analyzer(_NAME, model, task, context.device == "cpu", output_dir=folder, **quiet)
        try:
            scores = _scores(analyzer, case)
        except UnsupportableModuleError as error:
            raise Unsupported("it refuses `same` padding that is longer on one side") from error
        finally:
            gc.unfreeze()
        outputs, bases = _estimates(analyzer, case)
    return Observation(outputs | scores, bases)


_SOMETIMES = (False, False, True)

VARIANTS = (
    Variant(
        name="analyzer",
        operation="kfac_influence",
        run=influence,
        cost="medium",
        conventions={"grouped_gradient": "averaged"},
        formats={"decompose": "wide"},
        options={
            "data_partitions": (1, 1, 2),
            "module_partitions": (1, 1, 2),
            "query_batches": (1, 2),
            "wider": (None, None, None, "all", "all", *_FACTOR_DTYPES, *_SCORE_DTYPES[1:]),
            "by_name": (False, True),
            "says_shared": _SOMETIMES,
            "save_memory": _SOMETIMES,
            "narrow_decomposition": _SOMETIMES,
            "batch_size_search": _SOMETIMES,
            "checkpointing": _SOMETIMES,
            "in_place_activation": (False,) * 5 + (True,),
        },
    ),
)
