/* Prints the hypervisor's signature and its paravirtual feature bits. */
#include <cpuid.h>
#include <stdio.h>

int main(void)
{
    unsigned eax, name[4] = {0}, unused[3];
    __cpuid(0x40000000, eax, name[0], name[1], name[2]);
    __cpuid(0x40000001, eax, unused[0], unused[1], unused[2]);
    printf("%s %u\n", (char *)name, eax);
    return 0;
}
