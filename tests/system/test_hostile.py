from tests.support.checkpoints import tiny_checkpoint
from tests.support.hostile import run_hostile


def test_one_key_sees_no_error_while_another_attacks(tmp_path, smol):
    model = tiny_checkpoint(tmp_path / "model", tokenizer=smol, max_position_embeddings=8192)
    report = run_hostile(tmp_path, model, seconds=10, baseline=1, flood=300)
    assert report["hostile"]["requests"]
    assert not report["hostile"]["errors"]
    outcomes = report["hostile"]["a"]
    assert "inbox: sent" in outcomes
    assert not [outcome for outcome in outcomes if ": 5" in outcome], "a healthy server gave 5xx"
