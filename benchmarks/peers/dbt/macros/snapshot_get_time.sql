{# Dates rows by the snapshot's time, not the clock's, so that they can be compared with the other implementations'. #}
{% macro duckdb__snapshot_get_time() -%}
    {%- if execute -%}
        '{{ run_query("select content from read_text('as_of.txt')")[0][0] }}'::timestamp
    {%- endif -%}
{%- endmacro %}
