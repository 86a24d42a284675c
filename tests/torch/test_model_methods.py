"""A packed model's public methods, beside those of the dense model with the same values."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import toys
import transformers
from torch import nn

import fewbits.torch as fbt


def pair(scheme="fp8", architecture="LlamaForCausalLM", tied=True, **options):
    model, twin = (toys.toy(architecture, tie_word_embeddings=tied) for _ in range(2))
    fbt.quantize_(model, scheme, **options)
    for name, parameter in twin.named_parameters():
        weight = model.get_parameter(name)
        parameter.data = weight.dequantize() if type(weight) is fbt.PackedWeight else weight.data
    return model, twin


def assert_close(a, b):
    torch.testing.assert_close(toys.outputs(a), toys.outputs(b), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_counts_and_sizes(tied):
    model, twin = pair(tied=tied)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == twin.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())
    stored = fbt.quantize_(twin, "fp8").bytes_after
    assert model.get_memory_footprint(return_buffers=False) == stored
    assert model.get_memory_footprint() == stored + sum(x.nbytes for x in model.buffers())
    assert not any(isinstance(p, fbt.PackedWeight) for p in model.parameters())


def test_a_model_with_no_parameter_left():
    model, twin = pair(architecture="OlmoForCausalLM")
    assert not list(model.parameters())
    assert (model.dtype, model.device) == (twin.dtype, twin.device)
    assert torch.equal(*(x.generate(toys.IDS, max_new_tokens=2) for x in (model, twin)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "scheme", "tied"),
    [
        ("LlamaForCausalLM", "fp8", True),
        ("LlamaForCausalLM", "nvfp4", False),
        ("BertForMaskedLM", "fp8", True),
        ("BartForConditionalGeneration", "fp8", True),
    ],
)
@pytest.mark.parametrize("size", [None, 100, 170])
def test_resizing_keeps_the_old_rows_and_the_tie(architecture, scheme, tied, size, tmp_path):
    model, twin = pair(scheme, architecture, tied)
    for x in (model, twin):
        assert x.resize_token_embeddings(size, mean_resizing=False) is x.get_input_embeddings()
    head, table = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    assert (type(head), head is table) == (fbt.PackedWeight, tied)
    assert len(head) == len(table) == model.config.vocab_size == (size or toys.VOCABULARY)
    old = (toys.outputs(x)[..., : toys.VOCABULARY] for x in (model, twin))
    torch.testing.assert_close(*old, rtol=1e-4, atol=1e-5)
    model.save_pretrained(tmp_path, portable=True)
    assert_close(fbt.from_pretrained(tmp_path), model)


def test_a_resize_that_fails_leaves_the_table_packed():
    model, twin = pair()
    with pytest.raises(ValueError, match="multiple"):
        model.resize_token_embeddings(170, pad_to_multiple_of=0.5)
    assert type(model.lm_head.weight) is fbt.PackedWeight
    assert_close(model, twin)


def test_new_embeddings_and_heads_are_tied():
    for x in (both := pair()):
        x.set_output_embeddings(nn.Linear(64, toys.VOCABULARY, bias=False))
        x.tie_weights()
    assert_close(*both)
    assert not any(isinstance(p, fbt.PackedWeight) for p in both[0].parameters())
    table = nn.Embedding(toys.VOCABULARY, 64)
    for x in both:
        x.set_input_embeddings(table)
        x.tie_weights()
        assert x.lm_head.weight is table.weight
    assert_close(*both)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_dequantize_gives_an_ordinary_model(architecture, tmp_path):
    model, twin = pair("nvfp4", architecture)
    model.dequantize().save_pretrained(tmp_path)
    assert [type(x) for x in model.modules()] == [type(x) for x in twin.modules()]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), twin)
    assert pair()[0].dequantize(torch.bfloat16).dtype == torch.bfloat16


def test_unfreezing_says_what_stays_frozen():
    with pytest.warns(UserWarning, match="packed weights stay frozen"):
        pair()[0].requires_grad_()


def test_gradients_pass_through_checkpointing():
    gradients = []
    for x in pair():
        x.gradient_checkpointing_enable()
        x.enable_input_require_grads()
        x.train()(toys.IDS, labels=toys.IDS).loss.backward()
        gradients.append(x.model.layers[0].input_layernorm.weight.grad)
    torch.testing.assert_close(*gradients)


def test_it_is_freed_at_once_and_copies_keep_the_methods():
    model, twin = pair()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(other, transformers.LlamaForCausalLM)
        assert other.num_parameters() == twin.num_parameters()
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


# These reach for a GPU, the hub or other processes, or start the model afresh.
_NOT_CALLED = {"cuda", "xpu", "ipu", "mtia", "compile", "forward", "generate", "post_init"}


def without_arguments():
    for name in dir(transformers.LlamaForCausalLM):
        member = inspect.getattr_static(transformers.LlamaForCausalLM, name)
        if name[0] != "_" and name not in _NOT_CALLED:
            if isinstance(member, property):
                yield name
            elif inspect.isfunction(member):
                _, *others = inspect.signature(member).parameters.values()
                if all(x.default is not x.empty or x.kind >= x.VAR_POSITIONAL for x in others):
                    yield name


@pytest.mark.filterwarnings("ignore:requires_grad_")
def test_every_method_that_needs_no_argument_does_as_the_dense_models_does():
    """It leaves the same model, or fails in the same way."""
    both, called = pair(), 0
    for name in without_arguments():
        outcomes = []
        for x in map(copy.deepcopy, both):
            try:
                if inspect.ismethod(found := getattr(x, name)):
                    found()
                outcomes.append(toys.outputs(x.eval()).double())
            except Exception as error:
                outcomes.append(type(error))
        ours, theirs = outcomes
        if name == "dequantize" or isinstance(theirs, type):
            assert ours is theirs or name == "dequantize", name
        else:
            assert not isinstance(ours, type), (name, ours)
            assert (ours - theirs).norm() < 0.02 * theirs.norm(), name
            called += 1
    assert called > 50


def test_methods_that_would_change_a_packed_weight_say_why_not():
    model, _ = pair()
    with pytest.raises(TypeError, match="frozen"):
        model.apply(lambda x: isinstance(x, nn.Linear) and nn.init.zeros_(x.weight))
    for move in (lambda: model.to("meta"), lambda: model.to_empty(device="meta")):
        with pytest.raises(ValueError, match="meta"):
            move()


@pytest.mark.slow
def test_an_adapter_is_saved_beside_the_model_and_loaded(tmp_path):
    import peft

    model, _ = pair(tied=False)
    model.save_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    again = fbt.from_pretrained(tmp_path / "base")
    assert not torch.equal(toys.outputs(again), toys.outputs(model))
    again.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(toys.outputs(again), toys.outputs(model.eval()))
    with pytest.raises(ValueError, match="is an adapter for"):
        fbt.from_pretrained(tmp_path / "adapter", "fp8")


@pytest.mark.slow
def test_peft_trains_the_heads_that_it_is_to_save():
    import peft

    trained = []
    for x in pair(architecture="LlamaForSequenceClassification"):
        adapted = peft.get_peft_model(x, peft.LoraConfig(task_type="SEQ_CLS"))
        adapted(toys.IDS).logits.sum().backward()
        trained.append({name for name, p in adapted.named_parameters() if p.grad is not None})
    assert trained[0] == trained[1]
    assert any("score" in name for name in trained[0])


def test_the_class_of_a_packed_model_makes_ordinary_models(tmp_path):
    model, _ = pair()
    (other := type(model)(model.config).eval()).save_pretrained(tmp_path)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), other)
