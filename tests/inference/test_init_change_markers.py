"""Each sample inserts members 1 and 2, updates 1 twice at one time with the lines out of order, and deletes 2."""

import pytest

from scd_stream.errors import UsageError
from tests.inference.helpers import get_types

T1, T2 = "2024-01-01T00:00:00Z", "2024-02-01T00:00:00Z"
DMS_SEQUENCE = "2024020100000000000000000000000000"
SAMPLES = {
    "airbyte_postgres": f"""_airbyte_raw_id,_ab_cdc_lsn,_ab_cdc_updated_at,_ab_cdc_deleted_at,id,city
a,1,{T1},,1,Oslo
b,2,{T1},,2,Rome
d,10,{T2},,1,Bern
c,9,{T2},,1,Graz
e,11,{T2},{T2},2,
""",
    "airbyte_mysql_uppercase": f"""_AB_CDC_LOG_FILE,_AB_CDC_LOG_POS,_AB_CDC_UPDATED_AT,_AB_CDC_DELETED_AT,id,city
bin.000001,4,{T1},"",1,Oslo
bin.000001,5,{T1},"",2,Rome
bin.000002,4,{T2},"",1,Bern
bin.000001,9,{T2},"",1,Graz
bin.000002,5,{T2},{T2},2,Rome
""",
    "fivetran": f"""_fivetran_id,id,city,_fivetran_deleted,_fivetran_synced
a,1,Oslo,false,{T1}
b,2,Rome,false,{T1}
a,1,Bern,false,{T2}
b,2,Rome,true,{T2}
""",
    "fivetran_history": f"""id,city,_fivetran_active,_fivetran_start,_fivetran_end,_fivetran_synced
1,Bern,true,{T2},9999-12-31T23:59:59.999Z,{T2}
1,Oslo,false,{T1},2024-01-31T23:59:59.999Z,{T2}
2,Rome,false,{T1},2024-01-31T23:59:59.999Z,{T2}
""",
    "dms": f"""Op,loaded,id,city,transact_seq
I,2024-01-01 00:00:00.000000,1,Oslo,
I,2024-01-01 00:00:00.000000,2,Rome,
U,2024-02-01 00:00:00.000000,1,Bern,{DMS_SEQUENCE}2
U,2024-02-01 00:00:00.000000,1,Graz,{DMS_SEQUENCE}1
D,2024-02-01 00:00:00.000000,2,,{DMS_SEQUENCE}3
""",
    "delta": f"""id,city,_change_type,_commit_version,_commit_timestamp
1,Oslo,insert,1,{T1}
2,Rome,insert,1,{T1}
1,Bern,insert,10,{T2}
1,Graz,delete,10,{T2}
1,Graz,update_postimage,9,{T2}
1,Oslo,update_preimage,9,{T2}
2,Rome,delete,10,{T2}
""",
}


@pytest.mark.parametrize("tool", SAMPLES)
def test_init_tool_markers_order_and_delete_rows(init, run_and_export, tool):
    config = init("changes.csv", text=SAMPLES[tool])
    assert (config["business_key"], get_types(config)) == (["id"], {"id": "int", "city": "string"})
    rows = run_and_export("load", "changes.csv")
    assert [(row["id"], row["city"]) for row in rows if row["is_current"]] == [(1, "Bern")]


@pytest.mark.parametrize(("header", "upsert", "delete"), [("Op", "I", "D"), ("action", "update", "delete")])
def test_init_sample_without_delete_still_marks_deletes(init, header, upsert, delete):
    config = init("changes.csv", text=f"{header},id,city\n{upsert},1,Oslo\n")
    assert delete in config["source"]["delete_when"][header]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dms.csv", "I,a1,Oslo\nU,a1,Bern\n", "AddColumnName"),
        ("raw.jsonl", '{"_airbyte_ab_id": "a", "_airbyte_data": {"id": 1}}\n', "flattening"),
    ],
)
def test_init_tool_file_without_column_names_is_refused(init, name, text, message):
    with pytest.raises(UsageError, match=message):
        init(name, text=text)
