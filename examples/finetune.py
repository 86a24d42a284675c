"""Fine-tune a packed model with PEFT and transformers' Trainer: `python examples/finetune.py`.

It needs `pip install peft accelerate`. Only the line that loads the model differs from a script for
bitsandbytes. The text is Python's own language reference.
"""

import sys
from pydoc_data.topics import topics

import peft
import torch
import transformers

import fewbits.torch as fbt


def examples(tokenizer, length):
    ids = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    return [
        {"input_ids": row, "labels": row} for row in torch.tensor(ids).unfold(0, length, length)
    ]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", folder="smol-adapter", steps=30, length=128):
    """Returns the held-out loss before training, after it, and with the adapter loaded afresh."""
    rows = examples(transformers.AutoTokenizer.from_pretrained(name), length)
    model = peft.prepare_model_for_kbit_training(fbt.from_pretrained(name, "nf4"))
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_checkpointing=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, config), arguments, train_dataset=rows[8:], eval_dataset=rows[:8]
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.model.save_pretrained(folder)
    after = trainer.evaluate()["eval_loss"]

    again = peft.PeftModel.from_pretrained(fbt.from_pretrained(name, "nf4").float(), folder)
    with torch.no_grad():
        loaded = again(**transformers.default_data_collator(rows[:8])).loss.item()
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after, and {loaded:.3f} once loaded.")
    return before, after, loaded


if __name__ == "__main__":
    main(*sys.argv[1:3])
