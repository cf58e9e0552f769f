"""Events from before an import's cut-over may lack the columns that were added since."""

from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history, wait_until

COLUMNS = DEFAULTS["columns"] | {"phone": {}}
IMPORTED = make_row(
    1, "B", 0, phone="x", surrogate_key=7, valid_from=make_timestamp(20), valid_to=None, is_current=True
)
EVENTS = [*[make_row(1, "A", 10)] * 1200, make_row(1, "B", 20), make_row(1, "C", 30), make_row(1, "D", 40, phone="y")]


def test_load_missing_column_is_accepted_only_up_to_cutover(on_each_backend):
    project = on_each_backend(columns=COLUMNS)
    project.run("import", project.write_input([IMPORTED]))
    if project.kafka:
        project.produce(EVENTS)
        wait_until(lambda: project.messages("new_scd2"))
    else:
        assert "1,201 already_applied" in project.load(*EVENTS).stderr
    assert [(each["_reason"], make_timestamp(30) in each["text"]) for each in project.messages("invalid")] == [
        ("missing_field", True)
    ]
    project.run("replay", project.write_input(EVENTS[:1]))
    assert summarize_history(project.export_checked_rows(), "city", "phone") == [
        (1, "A", None, 10, 20),
        (1, "B", "x", 20, 40),
        (1, "D", "y", 40, None),
    ]
