"""Every config key, with its meaning. The defaults are those of the published GiGPO-family runs."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from stepcredit import credit

TEMPLATE = """\
You are an agent in a text world, and you act one step at a time. {format}

Task: {task}
{history}
Current observation: {observation}
{actions}"""


def _open_section(options: dict[str, Any] | None = None) -> ConfigDict:
    """A section whose values are checked by whatever receives them."""
    return ConfigDict(options, type_safe=False, convert_dict=False)


def set_credit(config: ConfigDict, **options: Any) -> None:
    """Gives options to every estimator that has them, so that swapping estimators is fair."""
    for name, estimator in credit.ESTIMATORS.items():
        config.credit[name].update({k: v for k, v in options.items() if k in estimator.defaults})


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.iterations = 150

    config.model = model = ConfigDict()
    model.path = "Qwen/Qwen2.5-1.5B-Instruct"  # A hub id or a folder. None: see `scratch`.
    model.dtype = "bfloat16"  # Of the computation. The master weights are always float32.
    # A random Qwen3. Its low rotary base suits prompts of tens of tokens.
    model.scratch = ConfigDict({"layers": 2, "width": 64, "heads": 8, "rope_theta": 100.0})
    model.scratch.patch_pixels = placeholder(int)  # If set, a Qwen2.5-VL with such patches.
    model.freeze_vision = False  # Whether a vision tower is left untrained. With LoRA it always is.

    config.lora = lora = ConfigDict()
    lora.rank = placeholder(int)  # Train only adapters of this rank. None: train every weight.
    lora.alpha = 32.0  # An adapter's product is scaled by alpha / rank.

    config.env = env = ConfigDict()
    env.name = "chores"  # Or my_module:attribute.
    env.data_dir = placeholder(str)
    env.options = _open_section()  # Any other arguments of the environment.
    env.split = "train"
    env.horizon = 50  # The most turns that the policy gets.
    env.head_start = placeholder(int)  # In training, replay all but this many steps of a solution.
    env.workers = 8
    env.timeout = 120.0  # Seconds for one call into an environment.
    env.max_error_share = 0.25  # The run stops when more of a batch's episodes end in an error.

    config.prompt = prompt = ConfigDict()
    prompt.template = TEMPLATE  # What is constant comes first, so that prompts share a prefix.
    prompt.history = 2  # Past turns shown.
    prompt.max_tokens = 2048  # A longer prompt loses its oldest turns.
    prompt.think = True  # A free-form reply must reason in a think tag before it acts.
    prompt.tags = "action"  # The tags that hold an action, such as "search,answer".
    # None: each turn is a new message. Else the episode is one transcript, with all its turns in
    # view, and this template is written after each reply.
    prompt.follow_up = placeholder(str)

    config.rollout = rollout = ConfigDict()
    rollout.groups = 16  # Tasks in an iteration.
    rollout.group_size = 8  # Episodes of each task.
    rollout.temperature = 1.0
    rollout.reply_tokens = 512
    rollout.constrained = False  # The reply is one of the admissible actions, and nothing else.
    rollout.redraws = 0  # DAPO: how often a group whose rewards tie is replaced by a new task.

    _add_credit(config)
    _add_learning(config)
    _add_operations(config)
    return config


def _add_credit(config: ConfigDict) -> None:
    config.credit = ConfigDict()
    config.credit.estimator = "bipace"  # Or my_module:attribute, with its options in `custom`.
    config.credit.action_key = "action"  # Or "first_tokens": tell actions apart by 8 reply tokens.
    # The length of an estimator's schedule. None: `iterations` as the config file has it, so that
    # a run that is cut short or extended on the command line follows the same schedule.
    config.credit.schedule_iterations = placeholder(int)
    config.credit.custom = _open_section()
    for name, estimator in credit.ESTIMATORS.items():
        config.credit[name] = _open_section(dict(estimator.defaults))
    # The published GRPO runs used this baseline too. The radius goes with the model and the layer.
    set_credit(config, baseline="steps", radius=0.05)

    config.fingerprint = fingerprint = ConfigDict()  # For estimators that cluster states.
    fingerprint.source = "observation"  # Or "prompt" (its last token), or "lexical" (no model).
    fingerprint.layer = -12  # Indexes Hugging Face's hidden states. See `stepcredit calibrate`.

    config.probe = probe = ConfigDict()  # For estimators that need information gains.
    probe.lead_in = "<think>I know enough to answer.</think>\n<answer>"  # The gold answer follows.
    probe.measure = "log_probability"  # Its mean over the answer's tokens. Or "probability".


def _add_learning(config: ConfigDict) -> None:
    config.loss = loss = ConfigDict()
    loss.ratio = placeholder(str)  # One ratio per "token" or "turn". None: as the estimator says.
    loss.clip_low = 0.2
    loss.clip_high = 0.2  # DAPO: 0.28.
    loss.dual_clip = 3.0  # The cap on the ratio under a negative advantage. None: no cap.
    loss.kl = 0.01  # To the initial policy. At 0 no reference model is loaded.
    loss.entropy = 0.001
    # Whether the old policy is an extra pass of the trainer's, in place of the sampler's own
    # log-probabilities. None: only where bfloat16's rounding would swamp a clip range under 0.1.
    loss.rescore = placeholder(bool)

    config.optimizer = optimizer = ConfigDict()  # AdamW, for one epoch over an iteration's steps.
    optimizer.learning_rate = 1e-6
    optimizer.weight_decay = 0.01
    optimizer.max_grad_norm = 1.0
    optimizer.minibatch = 256  # The most agent steps in one update.
    optimizer.minibatch_groups = placeholder(int)  # Or, if set, the most whole groups.

    config.warm_start = warm_start = ConfigDict()  # The first iterations imitate known solutions.
    warm_start.iterations = 0  # They count among `iterations`.
    warm_start.episodes = 128  # In each of them.
    warm_start.learning_rate = placeholder(float)  # None: the optimizer's.

    config.critic = critic = ConfigDict()  # For estimators that need values.
    critic.learning_rate = 1e-3  # Only a small head is trained, hence the high rate.
    critic.clip = 0.5

    config.eval = evaluation = ConfigDict()
    evaluation.split = "test"
    evaluation.episodes = 128  # One for each of this many fixed tasks, or for all there are.
    evaluation.temperature = 0.4  # 0 is greedy.
    evaluation.horizon = placeholder(int)  # None: as in training.
    evaluation.every = 5


def _add_operations(config: ConfigDict) -> None:
    """Settings that change speed, memory and disk use, but not what is learnt."""
    config.checkpoint = ConfigDict({"every": 5, "keep": 2})

    config.log = ConfigDict()
    config.log.max_rollout_mb = placeholder(float)  # Beyond this, the oldest files are deleted.
    config.log.wandb_project = placeholder(str)  # Also log to this Weights & Biases project.

    config.mesh = mesh = ConfigDict()
    mesh.fsdp = placeholder(int)  # None: all the devices that `tensor` leaves.
    mesh.tensor = placeholder(int)  # None: the least that leaves a device 4 GiB of sampler weights.

    config.compute = compute = ConfigDict()
    compute.sample_batch = 128  # Replies decoded together, on all the devices.
    compute.rows = 1  # Packed rows for each `fsdp` device in one pass: a prefill or a micro-batch.
    compute.row_tokens = 4096
    compute.row_reply_tokens = 1024  # How many of a row's tokens may be scored.
    compute.logit_chunk = 256  # How many of those have logits at one time.
    compute.share_prefixes = True
    compute.remat = True
    # None: "blocked" on a CPU, "splash" or "cudnn" on a TPU or GPU in bfloat16, and else "xla".
    compute.attention = placeholder(str)
