"""The NEON path under qemu-user, on the smaller cases of each operation's own tests."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from tailrace.kernels.interface.backend import Clamped, Router
from tests.kernels.arm_machine import panel_widths
from tests.kernels.cpu import test_attention as attention
from tests.kernels.cpu import test_experts as experts
from tests.kernels.cpu import test_int8_cache as int8_cache
from tests.kernels.cpu import test_ops as ops
from tests.kernels.cpu import test_packed as packed
from tests.kernels.cpu import test_recurrent as recurrent
from tests.kernels.cpu import test_unpacked as unpacked
from tests.kernels.native_backends import ARM, arm_runner, every_dtype
from tests.kernels.reference import test_sampling as sampling

OBJDUMP = "aarch64-linux-gnu-objdump"


def cases(*rows):
    """Each row is a test and its last arguments."""
    named = [pytest.param(test, rest, id=test.__name__[len("test_") :]) for test, *rest in rows]
    return pytest.mark.parametrize(("check", "arguments"), named)


@every_dtype
@cases(
    (ops.test_linear_matches_the_reference, True),
    (ops.test_gated_linear_matches_the_reference,),
    (ops.test_one_table_serves_as_embedding_and_as_head,),
    (ops.test_nan_stays_in_its_row,),
    (ops.test_norms_match_the_reference, (5, 3, 21)),
    (experts.test_a_bank_matches_the_reference_and_skips_rows_of_no_expert, experts.ODD),
    (attention.test_mixed_steps_match_the_reference, attention.SHAPES[3]),
    (attention.test_windows_and_sinks_match_the_reference, 16),
)
def test_floating_point_weights_and_pages(check, arguments, dtype):
    check(ARM, dtype, *arguments)


@packed.every_scheme
@cases(
    (packed.test_products_are_near_the_reference, 70, 133),
    (packed.test_activations_that_need_no_rounding_give_exact_products,),
    (packed.test_no_sum_overflows_when_activations_line_up_with_the_weights,),
    (packed.test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other, torch.inf),
    (packed.test_one_packed_vocabulary_embeds_and_scores,),
    (packed.test_packed_experts_are_near_the_reference_in_any_batch, Clamped(1.5, 1.7)),
)
def test_packed_weights(check, arguments, scheme):
    check(ARM, scheme, *arguments)


@unpacked.every_packing
def test_weights_that_are_unpacked_on_the_way(packing):
    unpacked.test_every_code_and_scale_has_its_exact_value(ARM, packing)
    unpacked.test_products_match_the_reference_and_are_the_same_in_any_batch(ARM, packing, 37, 150)


@cases(
    (int8_cache.test_native_matches_the_reference, replace(attention.SMALL, window=21, sinks=True)),
    (recurrent.test_state_passes_between_slots_as_in_the_reference, "depthwise"),
    (recurrent.test_state_passes_between_slots_as_in_the_reference, "groups of 3"),
    (recurrent.test_state_passes_between_slots_as_in_the_reference, "delta, odd"),
    (experts.test_routing_matches_the_reference_with_ties_and_nan, 131, Router(120, 10, True)),
    (experts.test_mixing_ignores_what_lies_in_rows_of_no_expert,),
    (ops.test_rope_turns_views_in_place_and_leaves_the_rest, 41, 18),
    (ops.test_rope_follows_each_angles_axis,),
    (ops.test_select_copies_rows, [0, 0, 8, 3]),
    (ops.test_elementwise_operations_match_the_reference, (5, 3, 21)),
    (sampling.test_native_draws_equal_the_definition, 1001, 60),
)
def test_other_operations(check, arguments):
    check(ARM, *arguments)


@pytest.mark.parametrize(
    ("processor", "expected"), [("cortex-a72", ["portable"]), ("cortex-a76", ["neon", "portable"])]
)
def test_neon_is_chosen_only_on_a_processor_with_dot_products(processor, expected):
    assert list(panel_widths(arm_runner(), processor)) == expected


@pytest.mark.skipif(not shutil.which(OBJDUMP), reason=f"needs {OBJDUMP}")
def test_dot_products_stay_in_their_own_path():
    command = [OBJDUMP, "-dC", "--no-show-raw-insn", arm_runner()]
    functions = [
        text.partition("\n") for text in subprocess.check_output(command, text=True).split("\n\n")
    ]
    users = [name for name, _, code in functions if re.search(r":\t[su]dot", code)]
    assert users
    assert [name for name in users if "tailrace::neon::" not in name] == []
