"""A tiny model for the commands to run, whose words are w0 to w95."""

import tokenizers
import torch
import transformers
from fusing import small

import fewbits.torch as fbt

_TEMPLATE = """{% for m in messages %}
w{{ {'system': 4, 'user': 5, 'assistant': 6}[m.role] }} {{ m.content }}
{% endfor %} w6"""


def saved(folder, name="llama", **changes):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    small(name, None, eos_token_id=None, **changes).save_pretrained(folder)
    return folder


def continued(folder, text, new):
    """What the plain loop of transformers makes of the words, with the default weights."""
    ids = torch.tensor([[int(word[1:]) for word in text.split()]])
    model = fbt.from_pretrained(folder, "q8_0", activations="int8", fuse=False)
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new)
    return " ".join(f"w{i}" for i in made[0, ids.shape[1] :])
