"""Fingerprints of data."""

from orchestrator.snapshot import data, fingerprints


def test_large_data_is_sampled_within_a_budget(tmp_path):
    content = bytes(100_000)

    def digest_of(content, name="big"):
        (tmp_path / name).write_bytes(content)
        return fingerprints.meaning(
            data.Data.at(tmp_path / name, tmp_path / "store").fingerprint(1600)
        )

    assert digest_of(content) == digest_of(content, "copy")
    variants = (content, content + b"\0", b"1" + content[1:], content[1:] + b"1")
    assert len(set(map(digest_of, variants))) == 4
    between_two_blocks = content[:500] + b"1" + content[501:]
    assert digest_of(between_two_blocks) == digest_of(content)
    assert digest_of(bytes(500) + b"1" + bytes(500)) != digest_of(bytes(1001))
