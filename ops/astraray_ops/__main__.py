from astraray_ops.cli import main

main()
