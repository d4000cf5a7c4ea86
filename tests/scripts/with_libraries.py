"""Trains with two libraries that choose their device by asking `torch.cuda`."""

import tempfile

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from stable_baselines3 import PPO


def trained(model, train):
    weight = next(model.parameters())
    before = weight.detach().cpu().clone()
    train()
    return weight.device.type, not weight.cpu().equal(before)


encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
pairs = Dataset.from_dict({"anchor": ["a cat", "a red car"], "positive": ["kitten", "a vehicle"]})
agent = PPO("MlpPolicy", "CartPole-v1", n_steps=64)
with tempfile.TemporaryDirectory() as folder:
    loss = MultipleNegativesRankingLoss(encoder)
    trainer = SentenceTransformerTrainer(encoder, Arguments(folder), pairs, loss=loss)
    print(*trained(encoder, trainer.train), *trained(agent.policy, lambda: agent.learn(128)))
