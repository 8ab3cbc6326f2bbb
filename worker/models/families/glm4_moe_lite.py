"""GLM-4.7-Flash: DeepSeek V3 at other sizes."""

from tailrace.worker.models.layers.latent_attention import LatentConfig
from tailrace.worker.utils.files import Count, Positive


class Glm4MoeLiteConfig(LatentConfig, frozen=True, kw_only=True):
    """The config of GLM-4.7-Flash."""

    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1536
    first_k_dense_replace: int = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.8
