"""Fine-tune a small text model with LoRA, to tell notes on weeds from notes on machines.

It needs `pip install transformers peft`, and downloads a model of 90 MB.
"""

import itertools

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import oxteam

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = [
    ["Lantana", "Parthenium", "Rubber vine", "Thistle", "Nettle", "Ragwort", "Bindweed", "Dandelion"],
    ["The sprayer", "The tractor", "A pump", "The drone", "The mower", "A generator", "The truck", "The harvester"],
]
EVENTS = ["was found", "was photographed", "was reported", "was removed", "was seen again"]
PLACES = ["by the creek", "in the north paddock", "near the shed", "along the fence"]


def notes(subjects):
    parts = ((label, each) for label, names in enumerate(subjects) for each in itertools.product(names, EVENTS, PLACES))
    return [{"text": " ".join(words), "label": label} for label, words in parts]


def collate(rows):
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor([row["label"] for row in rows])}


torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
pretrained = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
model = peft.get_peft_model(pretrained, peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))

# The last two subjects of each kind are held out, so the model has to go by their meaning.
training, held_out = notes([names[:-2] for names in SUBJECTS]), notes([names[-2:] for names in SUBJECTS])

result = oxteam.fit(  # with no loss, the model's own is used
    model.train(),
    DataLoader(training, batch_size=32, shuffle=True, collate_fn=collate),
    optimizer=torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3),
    slice_size=16,
    epochs=4,
    validation=held_out,
    metrics={"accuracy": lambda logits, labels: (logits.argmax(1) == labels).float().mean()},
)

model.save_pretrained("lora-adapter")
print("accuracy on subjects that it has not seen:", round(result.history[-1]["val_accuracy"], 4))
