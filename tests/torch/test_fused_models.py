"""Fused transformers models, beside the same models unfused."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from conftest import pretending
from fusing import DECODERS, assert_close, generated, pair, small, tokens
from harness import DATA

import fewbits as fb
import fewbits.torch as fbt
from fewbits.arrays.devices import AMX
from fewbits.backends.cpu.jit import compiler
from fewbits.ops.chains.products import CHAINED_LINEAR
from fewbits.torch.fusion import cache as rooms
from fewbits.torch.fusion.steps import Steps

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def cramped(monkeypatch):
    """Caches outgrow their rooms."""
    monkeypatch.setattr(rooms, "_MOST_TOKENS", 6)


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], Steps._recorded
    monkeypatch.setattr(Steps, "_recorded", lambda *args: made.append(1) or record(*args))
    return made


def padded(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[1:, :3] = 0
    return {"input_ids": tokens(rows, length) * mask, "attention_mask": mask}


@pytest.mark.quick("llama", "gemma3_text", "gpt2", "qwen3_moe")
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_past_its_window_and_its_room(name, cramped):
    model, fused, report = pair(small(name))
    assert_close(generated(fused, tokens(1, 4)), generated(model, tokens(1, 4)))
    if name in ("llama", "qwen3", "phi3", "gpt2"):
        assert not report.in_torch
    assert_close(generated(fused, **padded(2, 9)), generated(model, **padded(2, 9)))
    assert (report.declined, report.replays) == ({}, 20)


@pytest.mark.quick("llama")
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "qwen3_moe"])
def test_a_dense_decoder(name):
    model, fused, report = pair(small(name, None))
    assert_close(generated(fused, **padded(2, 7)), generated(model, **padded(2, 7)))
    assert (report.declined, report.replays) == ({}, 10)


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_and_a_decoder(name, cramped):
    model, fused, report = pair(small(name))
    given = padded(2, 7) if name == "t5" else {"input_features": torch.randn(2, 8, 20)}
    assert_close(generated(fused, **given), generated(model, **given))
    assert (report.declined, report.replays) == ({}, 11)
    given["decoder_input_ids"] = tokens(2, 5)
    assert_close(fused(**given).logits, model(**given).logits)
    assert (report.declined, report.replays) == ({}, 12)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_an_encoder_needs_one_record_for_every_size(name, recordings):
    model, fused, report = pair(small(name))
    for rows, length in ((2, 7), (5, 30), (3, 4)):
        given = (
            padded(rows, length)
            if name == "bert"
            else {"pixel_values": torch.randn(rows, 3, 32, 32)}
        )
        assert_close(dict(fused(**given)), dict(model(**given)))
    assert (len(recordings), report.replays) == (1, 3)


def test_a_new_length_compiles_nothing(recordings, monkeypatch):
    model, fused, _ = pair(small("llama", "q4_0", "int8"))
    fused(tokens(1, 5))
    if CHAINED_LINEAR.host().features >= AMX:  # whose kernel takes over at 64 rows
        fused(tokens(1, 64))
    with monkeypatch.context() as patch:
        patch.setattr(compiler.Routine, "text", lambda routine: pytest.fail(routine.name))
        found = {n: fused(tokens(1, n)).logits for n in (2, 9, 40, 300, 1000)}
    assert len(recordings) == 1
    for n, logits in found.items():
        assert (logits - model(tokens(1, n)).logits).norm() < 0.02 * logits.norm()


def test_a_long_context_is_split_and_merged():
    model, fused, report = pair(small("llama"))
    assert_close(generated(fused, tokens(1, 1020)), generated(model, tokens(1, 1020)))
    assert report.replays == 10


def test_it_rounds_no_more_than_the_unfused_model():
    wanted = (model := small("llama"))(ids := tokens(2, 30)).logits
    model, fused, _ = pair(model.bfloat16())
    assert fused(ids).logits.dtype == torch.bfloat16
    assert (fused(ids).logits - wanted).norm() <= (model(ids).logits - wanted).norm()


@pytest.mark.quick("q2_k", "nvfp4")
@pytest.mark.parametrize("scheme", fb.formats.schemes.SCHEMES)
def test_a_table_in_any_scheme_is_looked_up_exactly(scheme):
    table = torch.nn.Embedding(300, 200)
    fbt.quantize_(table, scheme, filter=lambda *_: True)
    table, fused, report = pair(table)
    ids = torch.tensor([[0, 299, 64], [129, 7, 7]])
    assert torch.equal(fused(ids), table(ids))
    assert (report.replays, report.in_torch) == (1, {})
    for bad in (-1, 300):
        with pytest.raises(IndexError, match="from 0 to 299"):
            fused(ids.clamp(bad, bad))


@pytest.mark.quick("avx2")
@pytest.mark.parametrize("tier", ["generic", "avx2", "avx512"])
def test_other_tiers(tier):
    import machines

    if not machines.can_run(tier):
        pytest.skip(f"this CPU can neither run nor model {tier}")
    with pretending(machines.device(tier)):
        model, fused, report = pair(small("qwen3_moe"))
        assert_close(fused(tokens(2, 70)).logits, model(tokens(2, 70)).logits)
    assert report.replays == 1


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True, "top_p": 0.9}, {"prompt_lookup_num_tokens": 3}],
)
def test_ways_to_generate(options):
    model, fused, report = pair(small("llama"))
    ids, results = tokens(1, 4).repeat(1, 3), []
    for each in (model, fused):
        torch.manual_seed(1)
        results.append(each.generate(ids, max_new_tokens=12, pad_token_id=0, **options))
    assert torch.equal(*results)
    assert report.replays
    assert not report.declined


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_cache_is_carried_copied_pickled_and_edited(name):
    model, fused, report = pair(small(name))

    def turns(model):
        cache = model(tokens(1, 4), use_cache=True).cache
        logits = [model(tokens(1, 3), cache=cache).logits]
        twins = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
        logits += [
            model(tokens(1, 1, seed=i), cache=x).logits for i, x in enumerate((cache, *twins))
        ]
        held = cache.layers[0].keys
        cache.layers[1].values[:, :, -1] = 0
        logits.append(model(tokens(1, 2), cache=cache).logits)
        cache.batch_repeat_interleave(2)
        logits.append(model(tokens(2, 1), cache=cache).logits)
        assert isinstance(cache.layers[0], transformers.cache_utils.DynamicLayer)
        return (
            logits,
            held,
            [x.values for x in (*cache.layers, *twins[0].layers)],
            cache.get_seq_length(),
        )

    assert_close(turns(fused), turns(model))
    assert (report.declined, report.replays) == ({}, 7)
    assert b"fewbits" not in pickle.dumps(
        fused(tokens(1, 3), cache=transformers.DynamicCache()).cache
    )


def test_a_cache_grows_in_place():
    _, fused, _ = pair(small("llama"))
    fused(tokens(1, 4), cache=(cache := transformers.DynamicCache()))
    before = cache.layers[0].parts[0].data_ptr()
    for length in (1, 500, 1):
        fused(tokens(1, length), cache=cache)
    assert (cache.layers[0].parts[0].data_ptr(), cache.get_seq_length()) == (before, 506)


@pytest.mark.quick("llama-q8_0", "mistral-fp8", "gpt_oss-q8_0")
@pytest.mark.parametrize("scheme", ["q8_0", "fp8", "q4_1", "mxfp4"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_a_narrow_cache_holds_what_quantize_gives(name, scheme, cramped):
    class Rounding(transformers.DynamicCache):
        def update(self, k, v, *args, **kwargs):
            rounded = (fb.dequantize(fb.quantize(x, scheme)) for x in (k, v))
            return super().update(*rounded, *args, **kwargs)

    model, fused, report = pair(small(name, num_hidden_layers=1), kv_cache=scheme)
    wanted = generated(model, **padded(2, 5), cache=Rounding(config=model.config))
    assert_close(generated(fused, **padded(2, 5)), wanted, 2e-3)
    assert (report.declined, report.replays) == ({}, 10)
    assert not torch.allclose(generated(model, **padded(2, 5))[1], wanted[1], atol=1e-3)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-block", "q4_k", "int9"])
def test_a_cache_cannot_have_every_scheme(scheme):
    with pytest.raises(ValueError, match=r"scaled by itself|unknown scheme"):
        fbt.fuse_(torch.nn.Linear(1, 1), kv_cache=scheme)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_scaling_follows_the_position(kind):
    rope = {"rope_type": kind, "rope_theta": 10.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
        rope |= {"original_max_position_embeddings": 8}
    longest = 8 if kind == "dynamic" else 32
    model, fused, report = pair(
        small("llama", rope_parameters=rope, max_position_embeddings=longest)
    )
    for _ in range(2):
        assert_close(generated(fused, tokens(1, 4), new=8), generated(model, tokens(1, 4), new=8))
    assert_close(dict(fused.named_buffers()), dict(model.named_buffers()))
    assert all("changes the model's attributes" in x or "too often" in x for x in report.declined)
    assert kind == "dynamic" or report.replays == 15
    assert all(type(x) in (tuple, type) for x in dict.values(transformers.activations.ACT2FN))


def test_outputs_are_the_callers_own():
    model, fused, report = pair(small("llama"))
    for _ in range(2):
        first = fused(tokens(2, 5), output_hidden_states=True, labels=tokens(2, 5))
    fused(tokens(2, 5, seed=1), output_hidden_states=True, labels=tokens(2, 5))
    wanted = model(tokens(2, 5), output_hidden_states=True, labels=tokens(2, 5))
    assert (type(first), first.keys(), report.replays) == (type(wanted), wanted.keys(), 2)
    assert_close(
        (first.loss, first.logits, first.hidden_states),
        (wanted.loss, wanted.logits, wanted.hidden_states),
    )
    assert first.logits.is_contiguous()
    assert first["logits"] is first.logits


def test_threads_share_a_model_and_change_no_bit(threads):
    _, fused, report = pair(small("llama", "q4_0", "int8"))
    prompts = [tokens(1, 3 + 40 * i, seed=i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: generated(fused, ids), prompts))
    for count, ids, wanted in zip((1, 2, 5, 3), prompts, together, strict=True):
        threads(count)
        assert_close(generated(fused, ids), wanted, 0)
    assert not report.declined


def test_it_is_still_an_ordinary_model(tmp_path):
    model, fused, _ = pair(small("llama"), kv_cache="fp8")
    wanted = generated(fused, tokens(1, 4))
    assert isinstance(fused, transformers.LlamaForCausalLM)
    assert (repr(fused), inspect.signature(fused.forward)) == (
        repr(model),
        inspect.signature(model.forward),
    )
    fused.save_pretrained(tmp_path)
    loaded = fbt.from_pretrained(tmp_path, kv_cache="fp8")
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), loaded):
        assert_close(generated(twin, tokens(1, 4)), wanted, 0)
    assert_close(fused.dequantize()(tokens(1, 4)).logits, model(tokens(1, 4)).logits)
    fbt.quantize_(fused, "q4_0"), fbt.quantize_(model, "q4_0")
    assert_close(fused(tokens(1, 4)).logits, model(tokens(1, 4)).logits)
    assert fbt.fuse_(fused).replays == 1
    with pytest.raises(ValueError, match="only a fused model"):
        fbt.from_pretrained(tmp_path, kv_cache="fp8", fuse=False)


def test_a_model_is_freed_without_the_collector():
    _, fused, report = pair(small("llama"))
    generated(fused, tokens(1, 4), new=2)
    gc.collect()
    weight = weakref.ref(fused.model.norm.weight)
    del fused, report
    assert weight() is None


def test_a_stored_pickle_still_loads():
    model = pickle.loads((DATA / "fused1.pickle").read_bytes())
    assert model(torch.ones(2, 2)).tolist() == [[4.0], [4.0]]
    assert fbt.fuse_(model, kv_cache="q8_0").replays == 1


@pytest.mark.quick("q8_0")
@pytest.mark.parametrize("scheme", ["q8_0", None])
def test_torch_compile_needs_no_compiler(scheme, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    ran, run = [], Steps.run
    monkeypatch.setattr(Steps, "run", lambda steps, *args: ran.append(steps) or run(steps, *args))
    torch.compiler.reset()
    model = small("llama", scheme, num_hidden_layers=1)
    compiled = torch.compile(model, backend="fewbits", dynamic=True)
    for length in (5, 9):
        ids = tokens(2, length)
        assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)
    ((record,),) = ran[-1].records.values()
    assert (record.replays, record.kernels["linear"], record.kernels["attention"]) == (2, 8, 1)


def test_a_batch_as_long_as_the_cache_is_not_taken_for_it():
    model, fused, report = pair(small("llama"))
    for rows in (2, 3):
        ids = tokens(rows, 1)
        assert_close(generated(fused, ids, new=4), generated(model, ids, new=4))
    assert not report.in_torch


@pytest.mark.slow
def test_adapters_are_switched():
    import peft

    def each_way(model):
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, lora)
        adapted.add_adapter("other", copy.deepcopy(lora))
        results = [generated(adapted.eval(), tokens(1, 4))]
        adapted.set_adapter("other")
        with adapted.disable_adapter():
            results.append(generated(adapted, tokens(1, 4)))
        return [*results, generated(adapted, tokens(1, 4))]

    model, fused, report = pair(small("llama"))
    assert_close(each_way(fused), each_way(model))
    assert (report.replays, report.declined) == (10, {})


def test_gradients_reach_a_prefix_in_the_cache():
    model, fused, _ = pair(small("llama").requires_grad_(False))
    prefix, gradients = torch.randn(1, 2, 3, 16, requires_grad=True), []
    with torch.enable_grad():
        for each in (model, fused):
            cache = transformers.DynamicCache([(prefix, prefix)] * 2)
            gradients += torch.autograd.grad(each(tokens(1, 4), cache=cache).logits.sum(), prefix)
    assert_close(*gradients)


def test_with_no_address_space_it_runs_unfused(monkeypatch):
    model, fused, report = pair(small("llama"))
    monkeypatch.setattr(rooms, "_MOST_TOKENS", 1 << 52)
    monkeypatch.setattr(rooms, "_MOST_BYTES", 1 << 60)
    assert_close(generated(fused, tokens(1, 4)), generated(model, tokens(1, 4)))
    assert "no address space" in str(report)
