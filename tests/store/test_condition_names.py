"""Display names of conditions, which are built from their differing settings."""

from dataclasses import replace

import pytest
from conftest import compose_run_config
from hypothesis import given
from hypothesis import strategies as st

import grouplearn
from grouplearn.config.overrides import parse_override_values
from grouplearn.settings import SavedAgent
from grouplearn.store.condition_names import (
    LabeledCondition,
    build_condition_names,
    build_names_within_task,
    format_value,
)
from grouplearn.store.labels import build_labels


def plan_conditions(*sweeps):
    configs = [config for sweep in sweeps for config in grouplearn.plan(sweep.split())]
    return [LabeledCondition(config.condition, build_labels(config.condition, config.protocol)) for config in configs]


@pytest.mark.parametrize(
    ("sweeps", "expected_names"),
    [
        (["roster=a16"], ["a16"]),
        (["roster=a16 sharing=class_specific mixer=none,qmix"], ["a16, mixer=none", "a16, mixer=qmix"]),
        (["roster=a16 learner.lr=1e-3,1e-4"], ["a16, learner.lr=0.001", "a16, learner.lr=0.0001"]),
        (
            ["roster=a16", "roster=a64_a16 sharing=shared,private"],
            ["a16", "a64_a16, sharing=shared", "a64_a16, sharing=private"],
        ),
        (
            ["roster=a16", "roster=a16 train.episodes=null train.max_steps=500"],
            ["a16, train.episodes=100", "a16, train.max_steps=500"],
        ),
        (["roster=a16 env=cartpole,lunar_lander"], ["cartpole: a16", "lunar_lander: a16"]),
        (["roster=a16 protocol=code,text"], ["cartpole (code protocol): a16", "cartpole (text protocol): a16"]),
    ],
)
def test_names_list_the_differing_settings(sweeps, expected_names):
    assert build_condition_names(plan_conditions(*sweeps)) == expected_names


def test_names_omit_common_values_when_many_settings_vary():
    overrides = ["", "learner.n_step=3", "learner.dueling=true", "learner.gamma=0.5"]
    names = build_names_within_task(plan_conditions(*(f"roster=a16 {override}" for override in overrides)))
    assert names.names == ["a16", *(f"a16, {override}" for override in overrides[1:])]
    assert {"learner.n_step=1", "learner.dueling=false"} < set(names.common_settings)


def test_names_are_unique():
    all_conditions = plan_conditions(
        "roster=a16,a64_a16 learner.lr=1e-3,1e-4 train.episodes=100,null train.max_steps=50",
        "roster=a16,a64_a16 learner.n_step=1,3 epsilon=standard,half",
        "roster=a64_a16 agents.a16.learner.lr=1e-4,1e-2 agents.a64.frozen=true,false",
    )

    @given(st.lists(st.sampled_from(all_conditions), min_size=1, max_size=8))
    def check_uniqueness(conditions):
        assert len(set(build_condition_names(conditions))) == len(conditions)

    check_uniqueness()


def test_pretrained_agent_name_includes_its_directory_only_if_ambiguous():
    config = compose_run_config("roster=a64_a16", "agents.a64.frozen=true")

    def build_teacher_condition(condition_id, path):
        teacher, student = config.condition.per_agent
        teacher = replace(teacher, weights=SavedAgent(condition_id, "a64", None, path))
        return LabeledCondition(
            replace(config.condition, per_agent=(teacher, student)), build_labels(config.condition, "code")
        )

    good, poor = build_teacher_condition("a" * 12, "/lab/good/runs"), build_teacher_condition("b" * 12, "/lab/poor")
    assert build_condition_names([good]) == ["a64_a16, a64 pretrained and frozen"]
    assert build_condition_names([good, poor]) == [
        f"a64_a16, a64 pretrained in {directory} and frozen" for directory in ("good", "poor")
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a b", "a b"),
        (None, "null"),
        ([1, True], "[1,true]"),
        ([{"_target_": "a.B", "c": "d e"}], "[{_target_:a.B,c:'d e'}]"),
    ],
)
def test_format_value_uses_the_override_grammar(value, expected):
    assert format_value(value) == expected


@given(st.lists(st.text("a1 ,'\"\\") | st.sampled_from(["true", "null", "a\\", "a\\'b", "a\\b"])))
def test_formatted_list_of_strings_parses_to_the_same_list(strings):
    assert parse_override_values("key", format_value(strings)) == [strings]


def test_long_lists_of_environment_variants_are_abbreviated():
    variant_lists = [",".join(f"{{max_steps:{start + offset}}}" for offset in range(6)) for start in (10, 20)]
    sweeps = [f"roster=a16 eval.env_overrides=[{variants}]" for variants in ("", "{max_steps:5}", *variant_lists)]
    names = build_condition_names(plan_conditions(*sweeps))
    assert names[:2] == ["a16, eval.env_overrides=[]", "a16, eval.env_overrides=[max_steps=5]"]
    assert [name[:-10] for name in names[2:]] == ["a16, eval.env_overrides=[6 variants"] * 2
    assert names[2] != names[3]
