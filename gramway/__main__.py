from gramway._cli.main import main

main()
