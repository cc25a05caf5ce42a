import gc
import os
import signal

import pytest

# The workers have every core busy, so BLAS's idle threads would only spin in their way.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Numba's compiler makes millions of objects, and keeps many

# A shell starts background jobs with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These are skipped without --slow, as is any test that is marked `slow`.
SLOW_TESTS = {
    "test_the_library_on_four_ranks",
    "test_warmup_leaves_nothing_to_compile",
    "test_the_ring_under_every_ordering",
    "test_the_uai_competition_models",
    "test_standard_maps_survive_every_kind_of_false_closure",
    "test_a_trajectory_too_long_for_the_relaxation",
    "test_every_kernel_of_a_solve",
    "test_a_displaced_reconstruction_is_georeferenced_beside_another_piece",
    "test_solves_end_as_on_the_cpu",
    "test_the_plaza_example",
    "test_damaged_files_are_refused_or_harmless",
    "test_real_graphs_end_at_the_batch_optimum",
    "test_processes_that_fill_one_cache_at_once",
    "test_damage_gives_a_result_or_a_typed_error",
    "test_generalised_icp_on_real_scans_reaches_scipys_minimum",
    "test_one_pose_in_100_000_can_be_found_far_from_the_origin",
}


def pytest_addoption(parser):
    parser.addoption(
        "--slow",
        action="store_true",
        help="also run the long suites, the bounds checks and the builds for other processors",
    )


def pytest_collection_modifyitems(config, items):
    # The other builds take minutes, so one worker starts on them while the rest fill the cache.
    items.sort(key=lambda item: item.path.name != "test_builds.py")
    if not config.getoption("--slow"):
        for item in items:
            if item.originalname in SLOW_TESTS or item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow; pass --slow"))
