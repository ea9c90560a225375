"""Load, prepare and save networks, with errors that name the setting at fault."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import attention
import distributed
from config import Config, LoraConfig, UserError, derive_seed, require
from grading.reward_model import RewardModel
from harness import adapters, contents
from harness.fast_paths import (
    choose_attention,
    choose_compiled,
    compare_with_stock,
    compile_setting,
    last_layer_states,
    problem_on_any_rank,
)
from hf_sampler import without_sampling_defaults
from lora import add_adapters, import_peft, saved_buffers
from model import Critic, Network, Policy, layers_of, recompute, run_layer
from parallel import pipeline, spread, tensor_parallel
from reading.chat import end_ids
from support import linear
from support.cli import is_checkpoint
from support.console import say
from support.precision import is_matrix, matrices


def narrow_frozen_weights(network: Network) -> None:
    for parameter in matrices(network):
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(network.dtype)


def empty_copy(policy: Policy) -> Policy:
    """Its layers and adapters, for a sampler to fill with whole weights."""
    empty = {id(p): nn.Parameter(p.new_empty(0), False) for p in policy.parameters()}
    return copy.deepcopy(policy, empty)


def prepare_for_training(network: Network, config: Config) -> None:
    """Only after `choose_attention`: FSDP cannot recover from a kernel that fails."""
    parallel, unsplit = config.parallel, None
    if parallel.tensor > 1:
        network.row_multiple = tensor_parallel.ROW_MULTIPLE
    if parallel.splits_layers:
        unsplit = last_layer_states(network)
    for layer in network.layers():
        if any(map(spread.is_hollow, layer.parameters())):
            del layer.forward  # which gathered it
    if config.lora.rank:
        add_adapters(network, config.lora, derive_seed("lora", config.seed))
    if parallel.splits_weights and isinstance(network, Policy):
        vars(network)["for_sampling"] = empty_copy(network)  # in this way, it is no submodule
    compiles = compile_setting(network, config.model.compile) != "off" and network.trainable()
    if compiles and not parallel.splits_weights:
        for layer in network.layers():
            layer.forward = partial(run_layer, network, layer)
    if config.model.recompute:
        recompute(network.layers())
    narrow_frozen_weights(network)
    if network.dtype == torch.float32 and parallel.tensor == 1:
        linear.use_onednn(network)
    if parallel.splits_weights:
        distributed.shard(network, parallel)
    if compiles and parallel.splits_weights:
        say("training   not compiled: split layers could not fall back if that failed")
    elif compiles:
        choose_compiled(network, config)
    if unsplit:
        split = partial(last_layer_states, network)
        problem = problem_on_any_rank(
            compare_with_stock, network, network.dtype, unsplit, split, False
        )
        name, advice = network.lm.name_or_path, "parallel.shard=full works on any model"
        require(not problem, f"{name} does not work once it is split: {problem}. {advice}")


class Source(NamedTuple):
    path: str  # a hub name or a folder
    key: str = "model.path"  # the setting that names it
    trusted: bool = False  # whether code that comes with it may run
    adapter: str | None = None  # a peft adapter's folder, to be merged into the model at `path`

    @classmethod
    def of(cls, config: Config, key: str, path: str) -> "Source":
        path, trusted = os.path.expanduser(path), config.model.trust_remote_code
        try:
            base = contents.base_of(path)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        if base is None:
            return cls(path, key, trusted)
        return cls(base, f"{key} (the base of the adapter {path})", trusted, adapter=path)


def from_pretrained(kind: Any, source: Source, **options: Any) -> Any:
    with explained_failure(source):
        return kind.from_pretrained(source.path, trust_remote_code=source.trusted, **options)


@contextmanager
def explained_failure(source: Source) -> Iterator[None]:
    path, key = source.path, source.key
    require(
        not is_checkpoint(path),
        f"{key}: {path} is a checkpoint. Make it a model first: flatzero export {path} out=DIR",
    )
    require(
        not Path(path).is_dir() or Path(path, "config.json").is_file(),
        f"{key}: {path} holds no config.json. A run's model is in its final/ folder",
    )
    try:
        yield
    except Exception as error:  # transformers, the hub and safetensors each have their own types
        if distributed.is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own. To run that, set model.trust_remote_code=true"
        raise UserError(f"{key}: cannot load {path}: {cause}") from error


def without_weights(source: Source, kind: Any = AutoModelForCausalLM) -> Any:
    """The model's shapes, on the meta device."""
    config = from_pretrained(AutoConfig, source)
    with explained_failure(source), torch.device("meta"):
        return kind.from_config(config, trust_remote_code=source.trusted)


def check_plans(config: Config, policy: Source) -> None:
    """Refuse networks whose layers cannot be split as the settings ask, before any is read."""
    paths = {"critic.path": config.critic.path, "teacher.path": config.teacher.path}
    for source in [policy, *(Source.of(config, key, path) for key, path in paths.items() if path)]:
        lm = without_weights(source, kind_of(source))
        if config.parallel.tensor > 1:
            tensor_parallel.check(lm, layers_of(lm), config.parallel.tensor, source.path)
        if config.parallel.pipeline > 1:
            pipeline.check(lm, layers_of(lm), config.parallel.pipeline, source.path)


def context_length(source: Source) -> int | None:
    shape = from_pretrained(AutoConfig, source).get_text_config()
    length = getattr(shape, "max_position_embeddings", None)
    return length if length and length > 0 else None


def load_tokenizer(source: Source) -> Any:
    config = from_pretrained(AutoConfig, source)  # if the model is missing, the clearer error
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    require(
        is_causal or hasattr(config, "auto_map") or not hasattr(config, "vision_config"),
        f"{source.key}: {source.path} is a vision-language model ({config.model_type}) whose text "
        "part transformers cannot load by itself. Take a text model",
    )
    if source.adapter and Path(source.adapter, "tokenizer_config.json").is_file():
        with explained_failure(source):
            return AutoTokenizer.from_pretrained(
                source.adapter, config=config, trust_remote_code=source.trusted
            )
    tokenizer = from_pretrained(AutoTokenizer, source)
    # Without its files, a tokenizer may come up empty instead of failing.
    has_words = tokenizer.encode("1", add_special_tokens=False)
    require(has_words, f"{source.key}: {source.path} has no tokenizer")
    return tokenizer


def load_weights(
    kind: Any, source: Source, stored: torch.dtype, share_on: torch.device | None = None
) -> Any:
    """In fp32, but with the matrices in `stored`. No wider copy of them all is ever held.

    With a device to `share_on`, this rank keeps only its share of the layers: see spread.py.
    """
    if share_on is None:
        return read_weights(kind, source, stored)
    with spread.reading_rows() if can_read_rows(source, kind) else distributed.in_turn():
        narrower = precision_of_files(source) if stored == torch.float32 else stored
        lm = read_weights(kind, source, narrower)
        spread.keep_rows(lm, layers_of(lm), share_on, stored)
    spread.make_ends_whole(lm, layers_of(lm))
    for layer in layers_of(lm):
        layer.forward = spread.gathered(layer)(layer.forward)
    recompute(layers_of(lm))  # or backward would keep them all
    return lm


def precision_of_files(source: Source) -> torch.dtype:
    """bf16 if that rounds no weight. transformers then maps the files, and copies nothing."""
    kinds = set()
    with explained_failure(source):
        folder = Path(transformers.utils.cached_file(source.path, "config.json")).parent
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return torch.bfloat16 if kinds == {"BF16"} and not source.adapter else torch.float32


def can_read_rows(source: Source, kind: Any = AutoModelForCausalLM) -> bool:
    return not source.adapter and spread.can_read_rows(without_weights(source, kind))


def read_weights(kind: Any, source: Source, stored: torch.dtype) -> Any:
    def narrow(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        # As the model is built: transformers reads each weight into its placeholder's dtype.
        is_new = parameter.is_meta and not hasattr(module, name)
        if is_new and is_matrix(module, parameter) and not source.adapter:
            parameter.data = parameter.data.to(stored)

    with register_module_parameter_registration_hook(narrow):
        lm, report = from_pretrained(kind, source, dtype=torch.float32, output_loading_info=True)
    # transformers would make them up, differently on every rank.
    missing = ", ".join(sorted(report["missing_keys"])[:3])
    require(not missing, f"{source.key}: {source.path} lacks weights, such as {missing}")
    if source.adapter:
        merge_adapter(lm, source)  # in fp32, or much of it would round away
        for parameter in matrices(lm):
            parameter.data = parameter.data.to(stored)
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        attention.switch(lm, "eager")  # stock SDPA drops the cap or refuses it
    return lm


def merge_adapter(lm: Any, source: Source) -> None:
    name = f"{source.key.partition(' ')[0]}: the adapter {source.adapter}"
    import_peft(name)
    try:
        whole = adapters.whole_model(lm, from_pretrained(AutoConfig, source))
        adapters.merge(lm, whole, str(source.adapter))
    except Exception as error:  # peft, torch and safetensors each have their own types
        cause = " ".join(str(error).split())
        raise UserError(f"{name} cannot be merged into {source.path}: {cause:.300}") from error


def fingerprint(source: Source, tokenizer: Any) -> str:
    """How format 1 knows a model: by its weights in bf16, its vocabulary and its template."""
    kind = kind_of(source) if source.key == "reward.model" else AutoModelForCausalLM
    total = 0
    for parameter in read_weights(kind, source, torch.bfloat16).parameters():
        for piece in parameter.detach().flatten().split(2**22):
            total += int(piece.bfloat16().view(torch.int16).sum(dtype=torch.int64))
    vocabulary = sorted(tokenizer.get_vocab().items())
    return f"{derive_seed(total, vocabulary, tokenizer.chat_template):016x}"


def is_classifier(source: Source) -> bool:
    names = from_pretrained(AutoConfig, source).architectures or []
    return any(name.endswith("ForSequenceClassification") for name in names)


def kind_of(source: Source) -> Any:
    classifier = transformers.AutoModelForSequenceClassification
    return classifier if is_classifier(source) else AutoModelForCausalLM


def load_policy(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    stored: torch.dtype = torch.float32,
    in_shares: bool = False,
) -> Policy:
    """Matrices that will not be trained can be `stored` in `dtype`, the precision of compute."""
    lm = load_weights(AutoModelForCausalLM, source, stored, device if in_shares else None)
    if hasattr(lm.config, "vision_config"):  # weight decay would wear down the part that is idle
        lm.requires_grad_(False)
        lm.get_decoder().requires_grad_(True)
        lm.get_output_embeddings().requires_grad_(True)
    return Policy(lm.to(device), dtype)


def load_critic(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    stored: torch.dtype,
    in_shares: bool,
) -> Critic:
    """From a causal LM, with a new head, or from a reward model, with that model's head."""
    lm = load_weights(kind_of(source), source, stored, device if in_shares else None)
    if not is_classifier(source):
        body = lm.model if lm.base_model is lm else lm.base_model  # Llama 4 misnames its own
        return Critic(body.to(device), dtype)
    head: Any = getattr(lm, "score", None)  # what transformers' causal classifiers call it
    require(
        isinstance(head, nn.Linear) and head.out_features == 1,
        f"{source.key}: a critic can start only from a causal classifier with one output, and "
        f"{source.path} is not one",
    )
    critic = Critic(lm.base_model.to(device), dtype)
    with torch.no_grad():
        critic.weight.copy_(head.weight[0])
        if head.bias is not None:
            critic.bias.copy_(head.bias)
    return critic


def load_teacher(config: Config, policy: Policy) -> Policy:
    source = Source.of(config, "teacher.path", str(config.teacher.path))
    in_shares = config.parallel.splits_weights
    teacher = load_policy(source, policy.device, policy.dtype, policy.dtype, in_shares)
    require(
        teacher.vocab_size >= policy.vocab_size,
        f"teacher.path: {source.path} has a smaller vocabulary, of {teacher.vocab_size:,} ids, "
        f"than the {policy.vocab_size:,} that the policy can sample",
    )
    say(f"teacher    {source.path}; {choose_attention(teacher, config.model.attention)}")
    prepare_for_training(teacher.requires_grad_(False), replace(config, lora=LoraConfig()))
    return teacher


def add_teachers_ends(config: Config, policy: Policy, tokenizer: Any) -> None:
    """A student learns its teacher's end tokens, so its replies must stop at them too."""
    source = Source.of(config, "teacher.path", str(config.teacher.path))
    theirs, own = load_tokenizer(source), policy.lm.generation_config
    configs = [own, policy.lm.config.get_text_config(), tokenizer, theirs]
    configs.append(from_pretrained(AutoConfig, source).get_text_config())
    with suppress(OSError):  # it need not have one
        configs.append(GenerationConfig.from_pretrained(source.path))
    policy.ends = list(dict.fromkeys(end_ids(tokenizer, *configs) + end_ids(theirs)))
    own.eos_token_id = policy.ends or None


def load_reward_model(source: Source, device: torch.device, dtype: torch.dtype) -> RewardModel:
    name = f"reward.model: {source.path}"
    require(is_classifier(source), f"{name} is no sequence classifier")
    tokenizer = load_tokenizer(source)
    classifier = load_weights(transformers.AutoModelForSequenceClassification, source, dtype)
    labels = classifier.config.num_labels
    require(labels <= 2, f"{name} has {labels} labels, and a reward needs 1 or 2")
    return RewardModel(classifier.to(device), tokenizer, dtype, context_length(source))


def save_pretrained(
    policy: Policy, tokenizer: Any, folder: Path, weights: dict[str, torch.Tensor] | None = None
) -> None:
    """`weights` take the place of the model's parameters, which may be shards or have adapters."""
    if weights is not None:
        weights = weights | saved_buffers(policy.lm)
    # transformers loads generation configs that it refuses to save, such as top_k without
    # do_sample. That must not cost a run its model.
    with without_sampling_defaults(policy.lm):
        policy.lm.save_pretrained(folder, state_dict=weights)
    generation = copy.deepcopy(policy.lm.generation_config)
    ends = end_ids(tokenizer, generation)  # the model has learned to stop at its template's too
    generation.eos_token_id = ends if ends[1:] else next(iter(ends), None)
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def load_reference(config: Config, source: Source, policy: Policy) -> Policy:
    if config.lora.rank:
        return policy  # with its adapters off
    # From `source`, so that a resumed run is held to the same model.
    in_shares = config.parallel.splits_weights
    reference = load_policy(source, policy.device, policy.dtype, policy.dtype, in_shares)
    reference.requires_grad_(False).use(policy.kernel)
    prepare_for_training(reference, config)
    return reference


def load_critic_for(config: Config, source: Source, policy: Policy) -> Critic:
    if config.critic.path:
        source = Source.of(config, "critic.path", config.critic.path)
    stored = policy.dtype if config.lora.rank else torch.float32
    in_shares = config.parallel.splits_weights
    critic = load_critic(source, policy.device, policy.dtype, stored, in_shares)
    require(
        critic.vocab_size >= policy.vocab_size,
        f"critic.path: {source.path} embeds fewer ids than the policy can sample",
    )
    say(f"critic     {source.path}; {choose_attention(critic, config.model.attention)}")
    prepare_for_training(critic, config)
    return critic
