"""A case's tokens as words, and a tokenizer that turns those back into the same tokens."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gradoracle.cases.model_steps import END, PAD, SamplesCase

# Each turn is its words and nothing else. The marks tell the assistant's tokens from the rest.
_CHAT = (
    "{% for turn in messages %}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }}{% endgeneration %}"
    "{% else %}{{ turn.content }}{% endif %}{% endfor %}"
)


def words(tokens: Iterable[int], *, with_end: bool = False) -> str:
    """TRL adds the end of a text by itself."""
    return "".join(f" {_word(t)}" for t in tokens if t != PAD and (with_end or t != END))


def tokenizer_for(case: SamplesCase) -> Any:
    vocabulary = {_word(token): token for token in range(case.vocabulary)}
    splitting = Tokenizer(models.WordLevel(vocabulary, unk_token=_word(PAD)))
    splitting.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=splitting,
        pad_token=_word(PAD),
        eos_token=_word(END),
        model_input_names=["input_ids", "attention_mask"],
        chat_template=_CHAT,
    )


def _word(token: int) -> str:
    return f"<{token}>"
