"""Unchanged Trainer and Lightning scripts inside `checked()`. PYTEST_DONT_REWRITE"""

import pytest
import torch
from inductor_device_assert import checked

pytestmark = [pytest.mark.native, pytest.mark.thorough]


def llama_with_lora():
    transformers, peft = map(pytest.importorskip, ["transformers", "peft"])
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.embed_tokens.weight.data[63] = torch.nan
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    return peft.get_peft_model(model, lora)


def rows():
    """In steps of four rows: a bad token in step 1, a bad label in 3, and a NaN's token in 4."""
    found = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(63, (24, 8))]
    found[5]["input_ids"][2], found[12]["labels"][3], found[19]["input_ids"][4] = 4321, 999, 63
    return found


def assert_skipped_the_bad_steps(model, errors, prefix=""):
    embedding = f"{prefix}base_model.model.model.embed_tokens"
    assert [(e.step, str(e)) for e in errors] == [
        (1, "index 4321 is out of range for embedding, whose size is 64"),
        (3, "index 999 is out of range for the loss, whose size is 64"),
        (4, f"input `{embedding}.weight` holds a NaN"),
    ]
    assert errors[0].module == errors[2].module == embedding
    trained = [w for name, w in model.named_parameters() if "lora_B" in name]
    assert all(weight.isfinite().all() and weight.any() for weight in trained)


@pytest.mark.parametrize("compiles", [False, True])
def test_trainer(device, tmp_path, compiles, monkeypatch):
    # To compile for a GPU, Trainer switches the whole process to TF32.
    monkeypatch.setattr(torch.backends, "fp32_precision", torch.backends.fp32_precision)
    transformers, _ = map(pytest.importorskip, ["transformers", "accelerate"])

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=1.0,
        torch_compile=compiles,
        use_cpu=device == "cpu",
        report_to=[],
        save_strategy="no",
    )
    model, errors = llama_with_lora(), []
    trainer = InOrder(model, arguments, train_dataset=rows())
    with checked(model, on_failure=errors.append):
        trainer.train()
    assert_skipped_the_bad_steps(model, errors)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning(device, precision):
    lightning = pytest.importorskip("lightning")
    if precision == "16-mixed" and device == "cpu":
        pytest.skip("it has no scaler on the CPU")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = llama_with_lora().train()

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([w for w in self.parameters() if w.requires_grad])

    trainer = lightning.Trainer(
        accelerator=device,
        precision=precision,
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        barebones=True,
    )
    task, errors = Task(), []
    with checked(task, on_failure=errors.append):
        trainer.fit(task, torch.utils.data.DataLoader(rows(), batch_size=2))
    assert_skipped_the_bad_steps(task, errors, "net.")
