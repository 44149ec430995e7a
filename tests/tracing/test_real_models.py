"""Pretrained models, downloaded from Hugging Face. Skipped where that cannot be reached."""

import pytest
import torch
import transformers

import nanguard as ng

MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, "transformer.h.2.mlp.c_proj"),
    "google-t5/t5-small": (
        transformers.AutoModelForSeq2SeqLM,
        "encoder.block.3.layer.1.DenseReluDense.wi",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_alarm_until_a_layer_overflows_float16(name):
    kind, layer = MODELS[name]
    try:
        model, tokenizer = (
            kind.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(
        ["The loss was", "translate English to German: it is late"],
        padding=True,
        return_tensors="pt",
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    with ng.trace(model):
        model.train()(**batch, labels=batch.input_ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for options in ({"do_sample": True, "top_k": 5, "top_p": 0.9}, {"num_beams": 2}):
            model.eval().generate(**batch, max_new_tokens=3, min_new_tokens=2, **options)

    weight = model.half().get_submodule(layer).weight.data
    weight *= 6e4 / weight.abs().max().item()
    finding = ng.explain(torch.no_grad()(lambda: model(**batch, labels=batch.input_ids).loss))
    assert (finding.module, "overflow" in finding.cause) == (layer, True)
