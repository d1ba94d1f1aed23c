from fbftl_flwr.cli.main import main

main()
