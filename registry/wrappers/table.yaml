# How multimodal models hold their text model. table.py describes each key.
# A wrapper that has no row gets the general rule alone. One that has a spec of its own does not come here.

sections: [text_config, llm_config]
within: [model.language_model, language_model]
towers: [vision*, visual*, audio*, image_*, video_*, multi_modal_projector*, mm_projector*, projector*, connector*,
         merger*, aligner*, mlp1.*]

# Older configs leave out each size that equals its text type's default.
omitted:
  llama | granite:
    {vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32}
  mistral:
    {vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32}
  qwen2 | qwen3:
    {vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, num_attention_heads: 32}
  cohere2:
    {vocab_size: 256000, hidden_size: 8192, intermediate_size: 22528, num_hidden_layers: 40, num_attention_heads: 64}
  persimmon:
    {vocab_size: 262144, hidden_size: 4096, intermediate_size: 16384, num_hidden_layers: 36, num_attention_heads: 64}
  opt: {vocab_size: 50272, hidden_size: 768, ffn_dim: 3072, num_hidden_layers: 12, num_attention_heads: 12}

wrappers:
  apertus1p5: {text: apertus1p5_text, own_head: true}
  aria: {text: aria_text}
  aya_vision: {default_text: cohere2, ties: by_default, own_head: true}
  blip-2 | instructblip | instructblipvideo:
    {default_text: opt, ties: as_text, own_head: true, towers: [qformer.*, query_tokens, language_projection.*]}
  cohere2_vision: {default_text: cohere2, ties: by_default}
  cosmos3_omni:
    text: qwen3_vl
    towers: [blocks.*, deepstack_merger_list.*, patch_embed.*, pos_embed.*]
    changes:
      weights:
        safetensors:
          prefix: [model, ""]
          layer:
            mixer:
              q: [self_attn.to_q, self_attn.q_proj]
              k: [self_attn.to_k, self_attn.k_proj]
              v: [self_attn.to_v, self_attn.v_proj]
              out: [self_attn.to_out, self_attn.o_proj]
              q_norm: [self_attn.norm_q, self_attn.q_norm]
              k_norm: [self_attn.norm_k, self_attn.k_norm]
          skip: ["*moe_gen*", "*.add_[qkv]_proj.*", "*.to_add_out.*", "*.norm_added_[qk].*", proj_in.*, proj_out.*,
                 time_embedder.*, action_*]  # the half that generates video, which text never passes through
  deepseek_vl | deepseek_vl_hybrid: {default_text: llama, ties: by_default, towers: [high_res_vision*]}
  fast_vlm | llava_onevision | video_llama_3: {default_text: qwen2, ties: either}
  fuyu: {default_text: persimmon, flat: true}
  gemma3n: {text: gemma3n_text, ties: by_default, own_head: true, towers: [embed_vision.*, embed_audio.*]}
  glm46v | glmga: {text: glm4v}
  got_ocr2 | internvl | ovis2 | pp_chart2table: {default_text: qwen2, ties: by_default}
  hy_v4_vl:
    text: hy_v4
    towers: [vit.*]
    changes:
      config: {defaults: {moe_intermediate_size: 2048, q_lora_rank: 2048, index_n_heads: 32}}
      layer: {mixer: {latent_norm: {eps: $rms_norm_eps}}}
      weights: {safetensors: {residual: {prefix: [hc_head, hc_head.hc_pre]}}}  # the second is as transformers saves it
  hyperclovax_vision_v2: {default_text: hyperclovax, ties: by_default, own_head: true}
  idefics2: {default_text: mistral, within: [model.text_model]}
  idefics3: {default_text: llama, within: [model.text_model], vision: {idefics3_vision: [towers/idefics3]}}
  janus: {default_text: llama, ties: by_default, towers: [vqmodel.*, generation_*]}
  kimi_k25:
    default_text: deepseek_v3
    text_aliases: [kimi_k2]
    ties: by_default
    changes:  # the second is as transformers saves it
      weights: {safetensors: {layer: {prefix: ["layers.{layer}", "blocks.{layer}"]}}}
  lfm2_vl:
    default_text: lfm2
    ties: by_default
    changes: {config: {aliases: {outer.tie_word_embeddings: outer.tie_embedding}}}
  lfm3_vl: {default_text: lfm3, ties: by_default}
  lighton_ocr: {default_text: qwen3, ties: by_default}
  llava:
    default_text: llama
    ties: either
    vision:
      clip_vision_model: [towers/clip, towers/llava]
      siglip_vision_model: [towers/siglip, towers/llava]
  llava_next:
    default_text: llama
    changes:
      config: {if_null: {logits_scaling: 1.0}}
      head: {scale: 1 / $logits_scaling}
  llava_next_video: {default_text: llama, ties: either}
  llava_onevision1_5: {default_text: qwen3, within: [model]}
  minicpm_ocr: {default_text: qwen3_5_text, ties: by_default}
  minicpmv4_6 | minicpmv4_7: {default_text: qwen3_5_text}
  minimax_m3_vl: {text: minimax_m3_vl_text, ties: either, towers: [patch_merge_mlp.*]}
  mistral3: {default_text: mistral, ties: by_default, vision: {pixtral: [towers/mistral3]}}
  nemotron_h_omni: {default_text: nemotron_h, ties: as_text, own_head: true, towers: [sound_*]}
  ovis2_5: {default_text: qwen3, within: [llm], towers: [vte.*]}
  perception_lm | video_llava | vipllava: {default_text: llama}
  qianfan_ocr:
    default_text: qwen3
    changes:  # the second is as transformers saves it
      weights: {safetensors: {layer: {prefix: ["layers.{layer}", "encoder.layers.{layer}"]}}}
  shieldgemma2: {default_text: gemma3_text, ties: either}
  smolvlm: {default_text: llama, within: [model.text_model]}

  # Speech and sound.
  audioflamingo3 | musicflamingo | qwen2_audio: {default_text: qwen2, ties: never}
  fun_asr_nano | moss_transcribe_diarize | qwen3_asr: {default_text: qwen3, ties: by_default}
  glmasr:
    default_text: llama
    ties: by_default
    changes:
      config:
        defaults: {vocab_size: 59264, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 28,
                   num_attention_heads: 16, num_key_value_heads: 4, max_position_embeddings: 8192, rms_norm_eps: 1e-5}
  granite_speech | granite_speech_plus: {default_text: granite, ties: by_default, own_head: true, towers: [encoder.*]}
  omniasr: {default_text: llama, ties: never}
  vibevoice_asr: {default_text: qwen2, ties: never, towers: [acoustic_tokenizer*, semantic_tokenizer*]}
  voxtral:
    default_text: llama
    ties: never
    changes:
      config:
        defaults: {vocab_size: 131072, hidden_size: 3072, intermediate_size: 8192, num_hidden_layers: 30,
                   num_key_value_heads: 8, head_dim: 128, max_position_embeddings: 131072, rms_norm_eps: 1e-5,
                   rope_theta: 100000000.0}

refused:
  paligemma | pi0 | pi05: its text model reads the whole prompt in both directions
  evolla | idefics | mllama: its text model has layers of cross-attention
  phi4_multimodal: its text model has an adapter for each modality
  diffusion_gemma: its text model denoises blocks of tokens, and does not predict the next one
  kyutai_speech_to_text | voxtral_realtime: its text model needs sound at every position
