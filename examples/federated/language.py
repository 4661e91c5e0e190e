"""One party has intents and another has slots, on different utterances. They share an encoder and keep their heads.

    pip install transformers
    python examples/federated/language.py DATA/snips [--examples 70] [--few 70]

The encoder is pretrained, and is run once on each utterance. A copy of its third layer learns: the upper ones of a
sentence encoder blur which word is which. It reads each word as the second layer left it, plus the whole utterance's
vector.
"""

import copy
import json
import random
import tempfile

import torch
from comparing import arguments, batches, compare, fit, grid
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

from oxteam import federate

LONGEST, BATCH, STEPS_A_ROUND, IGNORED = 32, 16, 5, -100
FROZEN = 2  # layers below the one that learns


def read(folder, pattern):
    """(intent, words, a B-, I- or O tag for each word)"""
    found = []
    for path in sorted(folder.glob(f"*/{pattern}")):
        ((intent, utterances),) = json.loads(path.read_bytes().decode(errors="replace")).items()
        for utterance in utterances:
            spans = [(span["text"].split(), span.get("entity")) for span in utterance["data"]]
            tags = [
                f"{'I' if at else 'B'}-{slot}" if slot else "O" for words, slot in spans for at in range(len(words))
            ]
            found.append((intent, [word for words, _ in spans for word in words], tags))
    return found


@torch.no_grad()
def encode(utterances, tokenizer, pretrained, intents, tags):
    """The learning layer's input, which tokens are real, the intent, and a tag for each word's first token."""
    options = {"padding": "max_length", "truncation": True, "max_length": LONGEST, "return_tensors": "pt"}
    tokens = tokenizer([words for _, words, _ in utterances], is_split_into_words=True, **options)
    mask, slots = tokens.attention_mask, torch.full(tokens.input_ids.shape, IGNORED)
    for row, (_, _, own) in enumerate(utterances):
        words = tokens.word_ids(row)
        for word in set(words) - {None}:
            slots[row, words.index(word)] = tags.index(own[word])
    hidden = torch.zeros(*mask.shape, pretrained.config.hidden_size)
    for rows in mask.sum(1).argsort().split(64):
        length = mask[rows].sum(1).max()
        real = mask[rows, :length]
        layers = pretrained(tokens.input_ids[rows, :length], real, output_hidden_states=True).hidden_states
        hidden[rows, :length] = layers[FROZEN] + mean_over(layers[-1], real[:, :, None])[:, None]
    return TensorDataset(hidden, mask, torch.tensor([intents.index(one[0]) for one in utterances]), slots)


def mean_over(hidden, mask):
    return (hidden * mask).sum(1) / mask.sum(1)


class Understander(nn.Module):
    def __init__(self, encoder, task, classes):
        super().__init__()
        self.encoder, self.task = encoder, task
        self.head = nn.Linear(encoder.output.dense.out_features, classes)

    def forward(self, batch):
        """Scores and targets, for each utterance or for each token."""
        length = batch[1].sum(1).max()
        mask = batch[1][:, :length, None].float()
        hidden = self.encoder(batch[0][:, :length], -1e9 * (1 - mask.mT[:, None]))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        if self.task == "intents":
            return self.head(mean_over(hidden, mask)), batch[2]
        return self.head(hidden).mT, batch[3][:, :length]


def loss(module, batch):
    return nn.functional.cross_entropy(*module(batch), ignore_index=IGNORED)


def optimizer_for(modules, lr):
    heads = [one for module in modules for one in module.head.parameters()]
    return torch.optim.AdamW(
        [{"params": modules[0].encoder.parameters()}, {"params": heads, "lr": 0.01}], lr, fused=True
    )


def spans(rows, tags):
    """(utterance, slot, first word, last word) of each slot, read as conlleval does."""
    found = []
    for row, own in enumerate(rows):
        for at, tag in enumerate(tags[one] for one in own):
            if tag[0] == "I" and found and found[-1][:2] == (row, tag[2:]) and found[-1][3] == at - 1:
                found[-1] = (*found[-1][:3], at)
            elif tag != "O":
                found.append((row, tag[2:], at, at))
    return set(found)


@torch.no_grad()
def figure(module, dataset, tags):
    """The accuracy of its intents, or the F1 of its slots."""
    answers = [module.eval()(dataset[rows]) for rows in dataset.tensors[1].sum(1).argsort().split(50)]  # like lengths
    if module.task == "intents":
        return sum((scores.argmax(1) == truth).sum().item() for scores, truth in answers) / len(dataset)
    rows = [pair for scores, truth in answers for pair in zip(scores.argmax(1), truth, strict=True)]
    guessed, true = (spans([pair[side][pair[1] != IGNORED] for pair in rows], tags) for side in (0, 1))
    return 2 * len(guessed & true) / (len(guessed) + len(true))


def main(options):
    pool, test = read(options.data, "train_*_full.json"), read(options.data, "validate_*.json")
    intents, tags = sorted({one[0] for one in pool}), sorted({tag for one in pool + test for tag in one[2]})
    tokenizer, pretrained = (kind.from_pretrained(options.encoder) for kind in (AutoTokenizer, AutoModel))
    top = pretrained.encoder.layer[FROZEN]
    random.Random(0).shuffle(pool)
    sizes, tasks = [options.few or options.examples, options.examples], ["slots" if options.few else "intents", "slots"]
    names = ["slot F1 of the party with few" if options.few else "intent accuracy", "slot F1"]
    held = 40 if options.quick else 700
    validation, test, pool = (
        encode(one, tokenizer, pretrained, intents, tags)
        for one in (pool[:held], test[:held], pool[held:][: max(sum(sizes), held)])
    )
    rounds = 6 if options.quick else 16 if max(sizes) < 200 else 80

    def alone(modules, datasets, seed, lr):
        for module, dataset in zip(modules, datasets, strict=True):
            centrally([module], [dataset], seed, lr)

    def centrally(modules, datasets, seed, lr):
        modules[-1].encoder, sources = modules[0].encoder, [batches(one, BATCH) for one in datasets]

        def total():
            return sum(loss(module, next(source)) for module, source in zip(modules, sources, strict=True))

        fit(nn.ModuleList(modules), optimizer_for(modules, lr), total, rounds * STEPS_A_ROUND)

    def joint(modules, datasets, seed, lr):
        choices = {"step": loss, "personal": "head", "batch_size": BATCH, "steps": STEPS_A_ROUND}
        parties = {
            name: federate.OwnModel(module, dataset, optimizer=optimizer_for([module], lr), **choices)
            for name, module, dataset in zip(
                ("few" if options.few else "intents", "slots"), modules, datasets, strict=True
            )
        }
        with tempfile.TemporaryDirectory() as out:
            federate.run(parties, out=out, rounds=rounds, seed=seed, proximal=0, progress=False)

    def figures(modules, dataset):
        return {name: figure(module, dataset, tags) for name, module in zip(names, modules, strict=True)}

    def method(train):
        def run(seed, lr):
            torch.manual_seed(seed)
            datasets = [TensorDataset(*pool[rows]) for rows in torch.randperm(len(pool))[: sum(sizes)].split(sizes)]
            modules = [
                Understander(copy.deepcopy(top), task, len(tags if task == "slots" else intents)) for task in tasks
            ]
            train(modules, datasets, seed, lr)
            chosen_by = figures(modules, validation)
            return chosen_by, chosen_by if options.validation else figures(modules, test)

        return run

    methods = {"alone": method(alone), "joint": method(joint), "pooled": method(centrally)}
    compare(
        methods,
        grid(lr=[1e-3] if options.quick else [3e-4, 1e-3, 3e-3]),
        lambda found: sum(found.values()),
        options.seeds,
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--examples", type=int, default=1400, help="for each party")
    parser.add_argument(
        "--few", type=int, metavar="N", help="the first party has only N requests, labelled with slots too"
    )
    parser.add_argument("--validation", action="store_true", help="report on the validation data, to choose a setting")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT, by name or folder")
    main(parser.parse_args())
