"""transformers' model of either family, run on one response at a time, and the losses in plain PyTorch."""

import functools

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText


def convert_parameter_name(name):
    """From transformers' name to the trainer's."""
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


class Oracle:
    def __init__(self, directory, banned_token_ids=()):
        self.model, loading_info = AutoModelForImageTextToText.from_pretrained(
            directory, dtype=torch.float32, output_loading_info=True
        )
        # transformers initializes a weight that it does not find, and only logs a warning.
        assert not any(loading_info.values()), loading_info
        self.image_processor = AutoImageProcessor.from_pretrained(directory)
        self._process_images = functools.cache(self._run_image_processor)
        self.banned_token_ids = list(banned_token_ids)
        self.parameters = {convert_parameter_name(name): p for name, p in self.model.named_parameters()}

    @torch.no_grad()
    def set_weights(self, weights):
        for name, value in weights.items():
            self.parameters[name].copy_(value)

    def logits(self, prompt, token_ids):
        """(len(token_ids), vocab_size): the logits that predict each of the response's tokens."""
        input_ids = torch.tensor([prompt.token_ids + token_ids])
        inputs = {"input_ids": input_ids}
        if prompt.images:
            inputs |= self._process_images(tuple(image.path for image in prompt.images))
            inputs["mm_token_type_ids"] = (input_ids == self.model.config.image_token_id).int()
        self.model.model.rope_deltas = None
        return self.model(**inputs, use_cache=False).logits[0, len(prompt.token_ids) - 1 : -1]

    def score(self, prompt, token_ids, temperature=1.0):
        """The log-prob and the entropy at each of the response's tokens."""
        logits = self.logits(prompt, token_ids) / temperature
        logits[:, self.banned_token_ids] = -1e9
        logprobs = logits.log_softmax(1)
        return logprobs[range(len(token_ids)), token_ids], -(logprobs.exp() * logprobs).sum(1)

    def compute_gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        return {
            name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()
        }

    def _run_image_processor(self, paths):
        images = [Image.open(path).convert("RGB") for path in paths]
        return self.image_processor(images=images, return_tensors="pt")


def compute_advantages(rewards, estimator):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    if rewards.max() == rewards.min():
        return torch.zeros_like(rewards)
    if estimator == "leave_one_out":
        return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6 if estimator == "standardised" else 1)


def compute_grpo_loss(oracle, groups, config, old_logprobs, reference_logprobs):
    """`old_logprobs` and `reference_logprobs` map id(response) to a tensor."""
    settings, losses = config.grpo, []
    for group in groups:
        advantages = compute_advantages(group.rewards, settings.advantage).tolist()
        for response, advantage in zip(group.responses, advantages, strict=True):
            logprobs, entropy = oracle.score(group.prompt, response.token_ids, config.rollout.temperature)
            log_ratio = logprobs - old_logprobs[id(response)]
            if settings.objective == "gspo":
                log_ratio = log_ratio.mean().expand_as(log_ratio)
            ratio = log_ratio.exp()
            if settings.objective == "gspo" and settings.importance_weights:
                # The paper's token form, in which a token's weight scales that token's own gradient.
                ratio = ratio.detach() * (logprobs - logprobs.detach()).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + (settings.clip_high or settings.clip))
            loss = -torch.minimum(ratio * advantage, clipped * advantage)
            if settings.objective == "cispo":
                loss = -clipped.detach() * advantage * logprobs
            if settings.importance_weights:
                weight = (old_logprobs[id(response)] - torch.tensor(response.logprobs)).exp()
                loss = loss * weight.clamp(max=settings.importance_cap)
            reference_log_ratio = reference_logprobs[id(response)] - logprobs
            kl = reference_log_ratio.exp() - reference_log_ratio - 1
            losses.append(loss + settings.kl_weight * kl - settings.entropy_weight * entropy)
    if settings.loss_mean == "sequence":
        return torch.stack([loss.mean() for loss in losses]).mean()
    if settings.loss_mean == "constant":
        return torch.cat(losses).sum() / (len(losses) * config.data.max_response_tokens)
    return torch.cat(losses).mean()
