"""What each instruction becomes on each vendor's GPUs."""

import re

import gpu_kernels
import pytest
from gpu_kernels import GROUP, start
from gpu_tools import AMD, GFX942, GFX1100, NVIDIA, SM_90, each

from tensorkiln import codegen, dtypes
from tensorkiln.codegen.gpu import device_module
from tensorkiln.loops import Builder

KERNELS = []


def kernel(write):
    """The kernels are compiled together, and a test looks up its own by name."""
    b, x, y, thread = start(write.__name__)
    write(b, x, y, thread)
    KERNELS.append(b.function)


@kernel
def copy(b, x, y, thread):
    b.store(y, thread, b.load(x, thread))


@kernel
def copy_vectors(b, x, y, thread):
    ours, index = b.shared(dtypes.float32, 4 * GROUP), b.lanes(4 * thread, 4)
    b.store(ours, index, b.load(x, index))
    b.barrier()
    b.store(y, index, b.load(ours, b.lanes(4 * (GROUP - 1 - thread), 4)))


@kernel
def reinterpret_shared(b, x, y, thread):
    ours = b.shared(dtypes.float32, GROUP)
    b.store(ours, thread, b.load(x, thread))
    b.barrier()
    byte = b.load(b.pointer(ours, dtypes.uint8), thread)
    b.store(b.pointer(y, dtypes.uint8), thread, byte)


@kernel
def publish(b, x, y, thread):
    b.store(y, thread, 1)
    b.barrier()
    b.store(x, thread, b.load(y, GROUP - 1 - thread))


@kernel
def multiply_then_add(b, x, y, thread):
    value = b.load(x, thread)
    b.store(y, thread, value * value + value)


@kernel
def divide_by_root(b, x, y, thread):
    b.store(y, thread, b.load(y, thread) / b.apply("sqrt", b.load(x, thread)))


@kernel
def exchange_doubles(b, x, y, thread):
    doubles = b.pointer(y, dtypes.float64)
    lane = b.load(b.pointer(x, dtypes.int64), thread)
    b.store(doubles, thread, b.exchange(b.load(doubles, thread), lane))


@kernel
def add_atomically(b, x, y, thread):
    b.atomic_update("add", y, thread // 2, b.load(x, thread))


@kernel
def fill(b, x, y, thread):
    with b.range(b.size_parameter("count")) as i:
        b.store(y, i, 0)


@pytest.fixture(scope="module")
def listing():
    texts = {}

    def of(name, target):
        if target not in texts:
            texts[target] = codegen.assembly(device_module(KERNELS, target), target)
        pattern = rf"^{name}:.*?\.end_amdhsa_kernel|\.entry {name}\(.*?^}}"
        return re.search(pattern, texts[target], re.DOTALL | re.MULTILINE)[0]

    return of


def accesses(text):
    return re.findall(r"\b(?:(?:global|flat|scratch|ds)_\w+|(?:ld|st)\.(?!param)[\w.]+)(?= )", text)


EXPECTED_ACCESSES = {
    ("copy", GFX942): "global_load_dword global_store_dword",
    ("copy", GFX1100): "global_load_b32 global_store_b32",
    ("copy", SM_90): "ld.global.b32 st.global.b32",
    ("copy_vectors", GFX942): "global_load_dwordx4 ds_write_b128 ds_read_b128 global_store_dwordx4",
    ("copy_vectors", GFX1100): "global_load_b128 ds_store_b128 ds_load_b128 global_store_b128",
    ("copy_vectors", SM_90): "ld.global.v4.b32 st.shared.v4.b32 ld.shared.v4.b32 st.global.v4.b32",
    ("reinterpret_shared", GFX1100): "global_load_b32 ds_store_b32 ds_load_u8 global_store_b8",
    ("reinterpret_shared", SM_90): "ld.global.b32 st.shared.b32 ld.shared.b8 st.global.b8",
}


@pytest.mark.parametrize(("name", "target"), EXPECTED_ACCESSES, ids=lambda x: getattr(x, "cpu", x))
def test_an_access_is_one_instruction_for_its_own_address_space(listing, name, target):
    assert accesses(listing(name, target)) == EXPECTED_ACCESSES[name, target].split()


def test_a_barrier_waits_for_stores_and_drops_stale_cache_lines(listing):
    order = ("global_store", "s_waitcnt_vscnt", "s_barrier", "buffer_gl0_inv", "global_load")
    assert re.search(".*".join(order), listing("publish", GFX1100), re.DOTALL)
    assert re.search(r"st\.global.*bar\.sync.*ld\.global", listing("publish", SM_90), re.DOTALL)


@each(GFX942, GFX1100, SM_90)
def test_a_product_and_a_sum_are_never_fused_unasked(listing, target):
    """`ptxas` would fuse a `mul` that doesn't name its rounding."""
    text = listing("multiply_then_add", target)
    assert re.search(r"(v_mul_f32|mul\.rn\.f32).*(v_add_f32|add\.rn\.f32)", text, re.DOTALL)
    assert not re.search("fma|mad_f", text)


@each(GFX942, GFX1100)
def test_amd_division_is_refined_and_subnormals_are_kept(listing, target):
    text = listing("divide_by_root", target)
    assert "v_div_fixup_f32" in text
    assert "v_rsq_f32" not in text
    assert ".amdhsa_float_denorm_mode_32 3" in text
    assert ".amdhsa_ieee_mode 1" in text


def test_nvidia_division_is_rounded_and_subnormals_are_kept(listing):
    found = re.findall(r"\b(?:div|sqrt|rsqrt|rcp)\.[\w.]+", listing("divide_by_root", SM_90))
    assert found == ["sqrt.rn.f32", "div.rn.f32"]


@each(GFX942, GFX1100, SM_90)
def test_an_exchange_wraps_its_lane_and_moves_each_word(listing, target):
    assert len(re.findall("ds_bpermute|shfl.sync.idx", listing("exchange_doubles", target))) == 2
    assert re.search(rf"and i64 \S+, {target.wave - 1}\n", device_module(KERNELS, target))


@each(GFX942, GFX1100, SM_90)
def test_an_atomic_sum_is_one_instruction(listing, target):
    found = re.findall(r"global_atomic\w+|atom\.[\w.]+", listing("add_atomically", target))
    assert found in (["global_atomic_add_f32"], ["atom.global.add.f32"])


@each(GFX942, GFX1100, SM_90)
def test_a_loop_never_becomes_a_call(listing, target):
    assert not re.search(r"memset|\bcall\b|s_swappc", listing("fill", target))


@each(*AMD)
def test_the_wave_is_as_wide_as_the_target_says(listing, target):
    is_narrow = ".amdhsa_wavefront_size32 1" in listing("copy", target)
    assert target.wave == (32 if is_narrow else 64)


# From the release notes of the PTX instruction set.
FIRST_PTX = {
    80: 7.0,
    86: 7.1,
    87: 7.4,
    89: 7.8,
    90: 7.8,
    100: 8.6,
    103: 8.8,
    110: 9.0,
    120: 8.7,
    121: 8.8,
}


@each(*NVIDIA)
def test_ptx_has_the_oldest_version_that_knows_the_processor(target):
    module = device_module([gpu_kernels.miscellany()], target)
    version = FIRST_PTX[int(target.cpu.removeprefix("sm_"))]
    assert f".version {version}\n.target {target.cpu}\n" in codegen.assembly(module, target)


@each(GFX1100, SM_90)
def test_a_parameter_may_have_any_name(target):
    b = Builder("named", (1, 1, 1))
    b.parameter('1 "größe"')
    assert "named" in codegen.assembly(device_module([b.function], target), target)
