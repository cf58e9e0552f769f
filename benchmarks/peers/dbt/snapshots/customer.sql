{% snapshot customer %}
{{ config(unique_key="id", strategy="check", check_cols=var("columns")[1:], hard_deletes="invalidate") }}
select {{ var("columns") | join(", ") }} from {{ var("relation") }}
{% endsnapshot %}
