"""The rows that the tables of all dialects share.

They cover the OpenAI and Anthropic SDKs, vLLM, llama.cpp's server, candle-vllm, Ollama and LM Studio.
"""

from typing import Any, TypeVar

from msgspec import Struct

from candelabra.api.common.basic_options import BasicOptions
from candelabra.api.common.body import CacheOptions
from candelabra.api.common.conversation_body import OutputConfig, TextConfig
from candelabra.api.common.structured_output import NamedSchema, ResponseFormat, StructuredOutputs
from candelabra.api.common.table import NoFields, Refused, Table, names
from candelabra.api.common.thinking_body import ReasoningConfig, ThinkingConfig
from candelabra.api.reply.format import THINK_TAGS

T = TypeVar("T", bound=Struct)

# A field is refused unless it is null or has one of the values listed, which ask for what happens anyway.
REFUSED: Refused = {
    # OpenAI
    "audio": (),
    "best_of": (1,),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    # Anthropic
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "thread": ({"type": "create"},),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "ec_transfer_params": ({},),
    "enable_response_messages": (False,),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "previous_input_messages": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_mm_kwargs": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp
    "adaptive_target": (-1,),
    "chat_format": (),
    "chat_parser": ("",),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "generation_prompt": ("",),
    "grammar": ("",),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "parse_tool_calls": (True,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget_end_tag": (THINK_TAGS.close,),
    "reasoning_budget_end_tags": ([THINK_TAGS.close],),
    "reasoning_budget_message": ("",),
    "reasoning_budget_start_tag": (THINK_TAGS.open,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "t_max_predict_ms": (0, -1),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # LM Studio and OpenRouter
    "integrations": ([],),
    "preset": ("",),
    "system_prompt": ("",),
    "top_a": (0,),
    # These are honoured by some dialects, and refused by the rest.
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "background": (False,),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "include": ([], ["reasoning.encrypted_content"]),
    "input": (),
    "instructions": ("",),
    "logprobs": (False,),
    "messages": ([],),
    "n": (1,),
    "n_cmpl": (1,),
    "n_probs": (0,),
    "output_config": ({},),
    "output_format": (),
    "previous_response_id": (),
    "prompt": ("",),
    "return_token_ids": (False,),
    "system": ("", []),
    "text": ({},),
    "thinking_budget": (-1,),
    "thinking_budget_tokens": (-1,),
    "thinking_token_budget": (-1,),
    "reasoning_budget_tokens": (-1,),
    "tool_choice": ("auto", "none"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate": (False,),
    "truncation": ("disabled",),
}

# How Ollama loads a model, and what it keeps of a prompt that is too long. They may also be in `options`.
OLLAMA_LOADING = names("draft_num_predict main_gpu num_batch num_ctx num_gpu num_keep num_thread use_mmap")

# These are accepted and ignored.
HARMLESS = frozenset().union(
    # Accounts, billing, routing and records
    names("""access_programs betas billing_policy diagnostics fallback_credit_token fallbacks inference_geo
    metadata request_id safety_identifier server_timeout_minutes service_tier session_id storage_routing store
    user user_profile_id workspace_id"""),
    # Speed and caching
    names("""backend_sampling cache_control cache_prompt guided_decoding_backend id_slot image mm_payload
    n_cache_reuse prediction prompt_cache_key prompt_cache_retention speculative.n_max
    speculative.n_min speculative.p_min speed sse_ping_interval stream_interval"""),
    # How to load the model, which the server's own flags have settled
    OLLAMA_LOADING | names("context_length draft_model keep_alive ttl"),
    # Ways to make room in a full context that this server lacks. The client gets an error instead.
    names("context_management n_discard n_keep shift"),
    # Settings of something that is refused above, or that this server does not have
    names("""adaptive_decay dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers
    dynatemp_exponent early_stopping grammar_lazy grammar_triggers grammar_type length_penalty max_tool_calls
    mirostat_eta mirostat_tau reasoning_control routed_experts_prompt_start spaces_between_special_tokens
    web_search_options xtc_threshold"""),
    # Reports on the work, beside the reply
    names("return_progress stream_options timings_per_token verbose"),
)

FORMAT = Table(
    ResponseFormat, harmless=names("name"), inner={"json_schema": Table(NamedSchema, {}, names("name"))}
)

INNER: dict[str, Table[Any]] = {
    "response_format": FORMAT,
    "output_format": FORMAT,
    "text": Table(TextConfig, inner={"format": FORMAT}),
    "output_config": Table(OutputConfig, {"task_budget": ()}, inner={"format": FORMAT}),
    "structured_outputs": Table(
        StructuredOutputs,
        {
            "disable_additional_properties": (False,),
            "disable_any_whitespace": (False,),
            "grammar": (),
            "structural_tag": (),
            "whitespace_pattern": (),
        },
    ),
    "thinking": Table(ThinkingConfig, harmless=names("block_binding")),
    # The whole reasoning is sent, so there is nothing to summarize.
    "reasoning": Table(
        ReasoningConfig, {"experimental": ({},), "mode": ("standard",)}, names("generate_summary summary")
    ),
    "prompt_cache_options": Table(CacheOptions, harmless=names("comparison_response_id mode ttl")),
    "options": Table(
        BasicOptions, {name: REFUSED[name] for name in ("mirostat", "typical_p")}, OLLAMA_LOADING
    ),
    "background_options": Table(NoFields, {"continuation_id": ()}, names("completion_window")),
    "resumption": Table(NoFields, {"token": ()}, names("type")),
}


def dialect_table(
    body: type[T], inner: dict[str, Table[Any]], harmless: frozenset[str] = frozenset()
) -> Table[T]:
    """The shared rows, less those for the fields that this dialect honours or finds harmless."""
    honoured = set(body.__struct_encode_fields__)
    refused = {name: values for name, values in REFUSED.items() if name not in honoured | harmless}
    tables = {name: table for name, table in (INNER | inner).items() if name not in refused}
    return Table(body, refused, (HARMLESS | harmless) - honoured, tables)
