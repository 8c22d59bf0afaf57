import sys

from rankrun_preflight.script.packages import installed_packages


def test_the_first_wins_and_doubtful_metadata_gives_no_version(tmp_path, monkeypatch):
    first = "Torch_XLA-2.9.0.dist-info old.style-1.2-py3.11.egg-info linked.egg-info checkout data"
    second = "torch_xla-2.1.0.dist-info ~orch-1.0.dist-info twice-1.dist-info twice-2.dist-info"
    for directory, names in (("first", first), ("second", second + " checkout-1.dist-info data-1.dist-info")):
        for name in names.split():
            (tmp_path / directory / name).mkdir(parents=True)
    (tmp_path / "first/linked.egg-info/PKG-INFO").write_text("Metadata-Version: 2.1\nVersion: 3.1\n")
    (tmp_path / "first/checkout/__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / name) for name in ("absent", "first", "second")])
    expected = {"torch-xla": "2.9.0", "old-style": "1.2", "linked": "3.1", "data": "1"}
    assert installed_packages() == expected | {"twice": "", "checkout": ""}
