"""One table, in the files that people save it as."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from actserve_policy import InvalidInput

TABLE = [[0.5, -1.25], [2.0, 0.0], [-3.5, 1200.75]]
SPACES = {"observation_space": "Discrete(3)", "action_space": "Discrete(2)"}
CSV = {
    "numpy": "5.0e-01,-1.25e+00\n2.0e+00,0.0e+00\n-3.5e+00,1.20075e+03\n",
    "numpy with spaces": "# left right\n0.5 -1.25\n2.0  0.0\n-3.5 1200.75\n",
    "pandas": ",0,1\n0,0.5,-1.25\n1,2.0,0.0\n2,-3.5,1200.75\n",
    "pandas without an index": "0,1\n0.5,-1.25\n2.0,0.0\n-3.5,1200.75\n",
    "pandas twice": ",Unnamed: 0,0,1\n0,0,0.5,-1.25\n1,1,2.0,0.0\n2,2,-3.5,1200.75\n",
    "names": "left,right\n0.5,-1.25\n2,0\n-3.5,1200.75\n",
    "sorted": "state,1,0\n2,1200.75,-3.5\n0,-1.25,0.5\n1,0,2\n",
    "German": "\ufeffQ-Werte;;;\r\n;;;\r\nState;Links;Rechts;\r\n0;0,5;-1,25;\r\n1;2;0;\r\n2;-3,5;1.200,75;\r\n",
    "tabs": 'state\tleft\tright\n0\t0.5\t-1.25\n1\t2\t0\n\n2\t(3.5)\t"1,200.75"\n',
    "state last": "left,right,state,remark\n-,-,-,-\n0.5,-1.25,0,fine\n2,0,1,\n-3.5,1200.75,2,goal\n",
    "long": "state,action,q\n0,0,0.5\n0,1,-1.25\n1,0,2\n2,1,1200.75\n2,0,-3.5\n",
}


@pytest.mark.parametrize("options", [{}, SPACES], ids=["alone", "with spaces"])
@pytest.mark.parametrize("form", CSV)
def test_every_form_of_csv_gives_the_same_table(form, options, imported, tmp_path):
    (tmp_path / "q.csv").write_bytes(CSV[form].encode())
    assert imported(tmp_path / "q.csv", **options).model.q_values.tolist() == TABLE


@pytest.mark.parametrize(
    "text",
    [
        ',0,1\n"(14, 10, True)",1.5,2\n"(4, 1, False)",3,4\n',
        "sum,card,ace,Hit,Stick\n14,10,TRUE,2,1.5\n4,1,FALSE,4,3\n",
        ",sum,card,ace,0,1\n0,14,10,True,1.5,2\n1,4,1,False,3,4\n",
        'state,action,value\n"(14, 10, 1)",hit,2\n"(14, 10, 1)",stick,1.5\n"(4, 1, 0)",0,3\n"(4, 1, 0)",1,4\n',
    ],
)
def test_a_state_may_have_parts_and_an_action_the_environments_name(text, imported, tmp_path):
    (tmp_path / "q.csv").write_text(text)
    q_values = imported(tmp_path / "q.csv", env="Blackjack-v1").model.q_values.reshape(32, 11, 2, 2)
    assert (q_values[14, 10, 1].tolist(), q_values[4, 1, 0].tolist(), q_values.sum()) == ([1.5, 2], [3, 4], 10.5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0,1\n5,6\n5,7\n", {}, r"a header or the first state's.*Discrete\(2\).*Discrete\(3\)"),
        ("0,0.5,1.5\n1,2.5,3.5\n2,4.5,5.5\n", {}, r"states or Q-values.*Discrete\(2\).*Discrete\(3\)"),
        ("a,b\n0.5,1\n0.5\n", {}, "line 3 has 1 cells"),
        ("a,b\n0.5,1\n0.5,\n", {}, "line 3 has the Q-value ''"),
        ("0.5,nan\n0.5,1\n", {}, "line 1 has the Q-value 'nan'"),
        ("a;b\n1.234;5\n2.345;6\n", {}, "could be 1.234 or 1234"),
        (",0,1,2\n0,0.5,1,2\n1,0.5,1,2\n", SPACES, "3 columns of Q-values, but there are 2 actions"),
        ("#DIV/0!,1.5\n0.5,1\n", {}, "line 1 has the Q-value '#DIV/0!'"),
        (",1.5\n0.5,1\n", {}, "line 1 has the Q-value ''"),
        ("Hit,Stay\n0.5,1\n0.5,1\n", {"env": "Blackjack-v1"}, "out of order, and 'Stay' is none"),
        ("", {}, "no row of Q-values"),
    ],
)
def test_a_doubtful_csv_file_is_refused_with_the_cause(text, options, message, imported, tmp_path):
    (tmp_path / "q.csv").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        imported(tmp_path / "q.csv", **options)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    "table",
    [
        np.array(TABLE),
        dict(enumerate(np.array(TABLE))),
        {(np.int64(state), action): value for (state, action), value in np.ndenumerate(TABLE) if value},
        {"env_id": "Hall-v0", "gamma": 0.9, "eval_seed": [], "qtable": np.array(TABLE)},
        {"episodes": 500, "Q": dict(enumerate(TABLE))},
    ],
    ids=["array", "by state", "by state and action", "among settings", "by state, among settings"],
)
def test_a_pickle_is_opened_only_when_trusted(table, imported, tmp_path):
    (tmp_path / "q.pkl").write_bytes(pickle.dumps(table))
    with pytest.raises(InvalidInput, match="`trust_pickle=True`"):
        imported(tmp_path / "q.pkl")
    assert imported(tmp_path / "q.pkl", trust_pickle=True).model.q_values.tolist() == TABLE


def test_an_array_under_a_name_that_does_not_tell_is_pointed_out(imported):
    with pytest.raises(InvalidInput, match="a whole array under 'visits'"):
        imported({"gamma": 0.9, "visits": np.array(TABLE)})


def test_a_defaultdict_opens_without_the_script_that_saved_it(imported, tmp_path):
    script = """
import collections, pickle
def new_row(): return [0.0, 0.0]
pickle.dump(collections.defaultdict(new_row, {1: [1.0, 2.0]}), open("q.pkl", "wb"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    policy = imported(tmp_path / "q.pkl", trust_pickle=True, **SPACES)
    assert policy.model.q_values.tolist() == [[0, 0], [1, 2], [0, 0]]


def test_a_key_may_be_a_state_with_parts_and_then_an_action(imported):
    policy = imported({((1, 0), 1): 2.5, "((0, 1), 0)": 1}, observation_space="MultiDiscrete([2, 2])")
    assert policy.model.q_values.tolist() == [[0, 0], [1, 0], [0, 2.5], [0, 0]]
