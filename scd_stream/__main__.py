from scd_stream.cli import main

main()
